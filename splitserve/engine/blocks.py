"""The KV block allocator."""

from collections.abc import Iterable


class BlockAllocator:
    """Hands out block numbers. Whoever takes a block owns it, and gives it back exactly once."""

    def __init__(self, num_blocks: int, block_size: int, first_block: int = 0) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._first_block = first_block
        # A stack, so that an underused pool keeps touching the same few pages.
        self._free = list(reversed(range(first_block, first_block + num_blocks)))
        self._taken = bytearray(num_blocks)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def take(self, count: int) -> list[int]:
        assert count <= len(self._free)
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self._taken[block - self._first_block] = 1
        return blocks

    def give_back(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            assert self._taken[block - self._first_block], f"block {block} was freed twice"
            self._taken[block - self._first_block] = 0
            self._free.append(block)
