"""Tell our router which blocks this worker has, over a call that lasts."""

import asyncio

import msgspec

from splitserve.engine.block_hashes import HASH_BYTES, BlockHash
from splitserve.engine.cache_feed import TIERS, CacheFeed, Tier
from splitserve.engine.sequence import Sequence
from splitserve.runtime.dynamo_adapter import Send
from splitserve.runtime.messages import CacheChanges

# After a message, while further changes gather. A router counts its own recent prompts itself.
_PAUSE_S = 0.5
_MOST_BYTES = 2**16 * HASH_BYTES  # in a field of one message


class CacheFollower:
    """One router's call. It starts with all that is cached, so a new call mends any loss."""

    def __init__(self, feed: CacheFeed) -> None:
        self._feed = feed
        self._stored: dict[Tier, set[BlockHash]] = {}
        self._removed: dict[Tier, set[BlockHash]] = {tier: set() for tier in TIERS}
        self._has_news = asyncio.Event()

    def stored(self, sequence: Sequence, start: int) -> None:
        self._add("GPU", sequence.hashes[start : sequence.num_published])

    def offloaded(self, hashes: list[BlockHash], start: int) -> None:
        self._add("CPU", hashes[start:])

    def removed(self, tier: Tier, hashes: list[BlockHash]) -> None:
        """These wait for the next store. A full pool evicts at every step, and that is not news."""
        self._removed[tier].update(hashes)
        self._stored[tier].difference_update(hashes)

    async def run(self, send: Send) -> None:
        self._stored = {tier: self._feed.hashes(tier) for tier in TIERS}
        self._feed.listeners.append(self)
        try:
            while True:
                self._has_news.clear()
                for tier in TIERS:
                    self._send(tier, send)
                await asyncio.sleep(_PAUSE_S)
                await self._has_news.wait()
        finally:
            self._feed.listeners.remove(self)

    def _add(self, tier: Tier, hashes: list[BlockHash]) -> None:
        self._stored[tier].update(hashes)
        self._removed[tier].difference_update(hashes)
        self._has_news.set()

    def _send(self, tier: Tier, send: Send) -> None:
        stored, removed = b"".join(self._stored[tier]), b"".join(self._removed[tier])
        self._stored[tier], self._removed[tier] = set(), set()
        for start in range(0, max(len(stored), len(removed)), _MOST_BYTES):
            part = slice(start, start + _MOST_BYTES)
            changes = CacheChanges(
                on_host=tier == "CPU", stored=stored[part], removed=removed[part]
            )
            send(msgspec.to_builtins(changes))
