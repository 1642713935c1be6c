"""The tier of host memory: which blocks it keeps a copy of. Pure."""

from collections import OrderedDict
from collections.abc import Callable

from splitserve.engine.block_hashes import BlockHash, count_known


class HostCache:
    """The most recently stored blocks, whether or not the device has them too.

    A block is always more recent than those after it, so whoever has one has all those before it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.hashes: OrderedDict[BlockHash, None] = OrderedDict()  # oldest first
        # Told of a sequence's first blocks, which are new to the tier from this index on.
        self.on_stored: Callable[[list[BlockHash], int], None] | None = None
        self.on_evicted: Callable[[list[BlockHash]], None] | None = None

    def count(self, hashes: list[BlockHash]) -> int:
        """How many of a sequence's first blocks it has. Looking does not count as a use."""
        return count_known(hashes, self.hashes)

    def store(self, hashes: list[BlockHash]) -> None:
        """Keep a sequence's first blocks, as many as fit."""
        kept, hashes = self.hashes, hashes[: self.num_blocks]
        first_new = self.count(hashes)
        kept.update(dict.fromkeys(reversed(hashes[first_new:])))
        for block_hash in reversed(hashes[:first_new]):
            kept.move_to_end(block_hash)
        evicted = [kept.popitem(last=False)[0] for _ in range(len(kept) - self.num_blocks)]
        if self.on_evicted and evicted:
            self.on_evicted(evicted)
        if self.on_stored and first_new < len(hashes):
            self.on_stored(hashes, first_new)
