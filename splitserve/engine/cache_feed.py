"""What a worker's cache gains and loses, over all its ranks, for those who route to it. Pure."""

from functools import partial
from typing import Protocol

from splitserve.engine.block_hashes import BlockHash
from splitserve.engine.blocks import BlockAllocator
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence


class CacheListener(Protocol):
    def stored(self, sequence: Sequence, start: int) -> None:
        """The sequence's published blocks are new to the worker from index `start` on."""

    def removed(self, hashes: list[BlockHash]) -> None: ...


class CacheFeed:
    """A worker has a block while any of its ranks does."""

    def __init__(self, scheduler: WorkerScheduler) -> None:
        self.listeners: list[CacheListener] = []
        self._ranks = scheduler.blocks.ranks
        for rank in scheduler.ranks:
            others = [each for each in self._ranks if each is not rank.allocator]
            rank.on_published = partial(self._published, others)
            rank.allocator.on_evicted = partial(self._evicted, others)

    def hashes(self) -> set[BlockHash]:
        return set().union(*(rank.published for rank in self._ranks))

    def _published(self, others: list[BlockAllocator], sequence: Sequence, start: int) -> None:
        for rank in others:
            start += len(rank.match(sequence.hashes[start : sequence.num_published]))
        if start < sequence.num_published:
            for listener in self.listeners:
                listener.stored(sequence, start)

    def _evicted(self, others: list[BlockAllocator], hashes: list[BlockHash]) -> None:
        for rank in others:
            hashes = [each for each in hashes if each not in rank.published]
        if hashes:
            for listener in self.listeners:
                listener.removed(hashes)
