"""The router's belief about the blocks that one worker has cached. Pure.

It only steers requests. Every worker looks a prompt up in its own cache, so a wrong belief costs
a recomputation and changes no token.
"""

from bisect import bisect_left

from splitserve.engine.block_hashes import BlockHash, count_known, split_hashes
from splitserve.runtime.messages import CacheChanges

# A prompt counts as cached for one or two of these after it was sent, by when the worker has told.
SENT_PERIOD_S = 2.0


class CachedBlocks:
    def __init__(self) -> None:
        self._reported: set[BlockHash] = set()
        self._on_host: set[BlockHash] = set()
        self._sent: set[BlockHash] = set()
        self._sent_before: set[BlockHash] = set()
        self._period_ends_s = 0.0

    def apply(self, changes: CacheChanges) -> None:
        tier = self._on_host if changes.on_host else self._reported
        tier.difference_update(split_hashes(changes.removed))
        tier.update(split_hashes(changes.stored))

    def forget_reports(self) -> None:
        self._reported.clear()
        self._on_host.clear()

    def note_sent(self, hashes: list[BlockHash]) -> None:
        """So that requests which arrive together, with one prefix, compute it once."""
        self._sent.update(hashes)

    def age(self, now_s: float) -> None:
        if now_s >= self._period_ends_s:
            self._sent, self._sent_before = set(), self._sent
            self._period_ends_s = now_s + SENT_PERIOD_S

    def match(self, hashes: list[BlockHash]) -> int:
        """How many of a prompt's first blocks its pool has. Who has one has all those before it."""
        if not hashes or self._lacks(hashes[0]):
            return 0
        return bisect_left(hashes, True, key=self._lacks)

    def match_on_host(self, hashes: list[BlockHash]) -> int:
        return count_known(hashes, self._on_host) if self._on_host else 0

    def _lacks(self, block: BlockHash) -> bool:
        return not (block in self._reported or block in self._sent or block in self._sent_before)
