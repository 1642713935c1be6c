"""The KV block allocator, which is also the prefix cache."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable

from splitserve.engine.block_hashes import BlockHash, count_known
from splitserve.engine.host_cache import HostCache


class BlockAllocator:
    """Hands out block numbers. Whoever takes or holds a block gives it back exactly once.

    A block is empty, held, or cached: published, and held by nobody. Cached blocks count as free.
    Once no block is empty they are evicted, in the order in which they became cached.

    Whoever holds a published block holds all those before it in its sequence, and gives them back
    last first. So the published blocks form a tree of prefixes, which loses only leaves.

    Published blocks are copied to `host` whenever they are given back, which takes no time.
    """

    def __init__(
        self, num_blocks: int, block_size: int, first_block: int = 0, host_blocks: int = 0
    ) -> None:
        self.host = HostCache(host_blocks)
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.on_evicted: Callable[[list[BlockHash]], None] | None = None
        self._first_block = first_block
        # A stack, so that an underused pool keeps touching the same few pages.
        self._empty = list(reversed(range(first_block, first_block + num_blocks)))
        self._num_holders = [0] * num_blocks
        self._cached: OrderedDict[int, None] = OrderedDict()
        self.published: dict[BlockHash, int] = {}
        self._hashes: dict[int, BlockHash] = {}  # the reverse of `published`

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def count(self, hashes: list[BlockHash]) -> int:
        """How many of these blocks of a sequence are published. Looking does not count as a use."""
        return count_known(hashes, self.published)

    def num_free_beside(self, matched: list[BlockHash]) -> int:
        """How many blocks could be taken once this published prefix is held."""
        num_held = bisect_left(matched, True, key=lambda each: self.published[each] in self._cached)
        return self.num_free - (len(matched) - num_held)

    def hold(self, matched: list[BlockHash]) -> list[int]:
        """The published blocks of these names."""
        blocks = [*map(self.published.__getitem__, matched)]
        for block in blocks:
            self._cached.pop(block, None)
            self._num_holders[block - self._first_block] += 1
        return blocks

    def take(self, count: int) -> list[int]:
        """Blocks to write to."""
        assert count <= self.num_free
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
        for block in blocks:
            self._num_holders[block - self._first_block] = 1
        return blocks

    def publish(self, blocks: list[int], hashes: list[BlockHash], start: int, end: int) -> int:
        """Share `blocks[start:end]`, which are full, sound and never written again.

        One whose hash is published already is replaced in `blocks` by that block, and becomes
        empty. Returns the index from which on the blocks are new to the cache.
        """
        first_new = start + self.count(hashes[start:end])
        self._let_go(blocks[start:first_new])
        blocks[start:first_new] = self.hold(hashes[start:first_new])
        new_blocks, new_hashes = blocks[first_new:end], hashes[first_new:end]
        self.published.update(zip(new_hashes, new_blocks, strict=True))
        self._hashes.update(zip(new_blocks, new_hashes, strict=True))
        return first_new

    def give_back(self, blocks: list[int]) -> None:
        """`blocks` are all those of one sequence, in its order."""
        if self.host.num_blocks:
            self.host.store([*filter(None, map(self._hashes.get, blocks))])
        self._let_go(blocks)

    def _let_go(self, blocks: list[int]) -> None:
        num_holders = self._num_holders
        for block in reversed(blocks):
            index = block - self._first_block
            assert num_holders[index], f"block {block} was freed twice"
            num_holders[index] -= 1
            if num_holders[index]:
                continue
            if block in self._hashes:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def _evict(self, count: int) -> list[int]:
        blocks = [self._cached.popitem(last=False)[0] for _ in range(count)]
        hashes = [self._hashes.pop(block) for block in blocks]
        for block_hash in hashes:
            del self.published[block_hash]
        if self.on_evicted:
            self.on_evicted(hashes)
        return blocks
