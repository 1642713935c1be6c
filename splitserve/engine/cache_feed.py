"""What a worker's cache gains and loses, over all its ranks, for those who route to it. Pure."""

from collections.abc import Collection
from functools import partial
from typing import Literal, Protocol

from splitserve.engine.block_hashes import BlockHash
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence

# The device's pool and host memory, by the names that vLLM's events give them.
Tier = Literal["GPU", "CPU"]
TIERS: tuple[Tier, ...] = ("GPU", "CPU")


class CacheListener(Protocol):
    def stored(self, sequence: Sequence, start: int) -> None:
        """The sequence's published blocks are new to the worker's pool from index `start` on."""

    def offloaded(self, hashes: list[BlockHash], start: int) -> None:
        """A sequence's first blocks, all in the pool, are new to host memory from `start` on."""

    def removed(self, tier: Tier, hashes: list[BlockHash]) -> None: ...


class CacheFeed:
    """A worker has a block in a tier while any of its ranks does."""

    def __init__(self, scheduler: WorkerScheduler) -> None:
        self.listeners: list[CacheListener] = []
        self._ranks = scheduler.blocks.ranks
        for rank in scheduler.ranks:
            others = [each for each in self._ranks if each is not rank.allocator]
            rank.on_published = partial(self._published, others)
            rank.allocator.on_evicted = partial(self._evicted, "GPU", others)
            rank.allocator.host.on_stored = partial(self._offloaded, others)
            rank.allocator.host.on_evicted = partial(self._evicted, "CPU", others)

    def hashes(self, tier: Tier) -> set[BlockHash]:
        return set().union(*(_hashes_in(tier, rank) for rank in self._ranks))

    def _published(self, others: list[BlockAllocator], sequence: Sequence, start: int) -> None:
        for rank in others:
            start += rank.count(sequence.hashes[start : sequence.num_published])
        if start < sequence.num_published:
            for listener in self.listeners:
                listener.stored(sequence, start)

    def _offloaded(self, others: list[BlockAllocator], hashes: list[BlockHash], start: int) -> None:
        start = max([start, *(rank.host.count(hashes) for rank in others)])
        if start < len(hashes):
            for listener in self.listeners:
                listener.offloaded(hashes, start)

    def _evicted(self, tier: Tier, others: list[BlockAllocator], hashes: list[BlockHash]) -> None:
        for rank in others:
            kept = _hashes_in(tier, rank)
            hashes = [each for each in hashes if each not in kept]
        if hashes:
            for listener in self.listeners:
                listener.removed(tier, hashes)


def _hashes_in(tier: Tier, rank: BlockAllocator) -> Collection[BlockHash]:
    return rank.published if tier == "GPU" else rank.host.hashes
