"""Tell routers which blocks this worker has: ours over a call, Dynamo's by its KV events."""

import asyncio
from typing import Any

import msgspec
from dynamo import _core as dynamo

from splitserve.engine.block_hashes import HASH_BYTES, BlockHash
from splitserve.engine.cache_feed import CacheFeed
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
        self._stored: set[BlockHash] = set()
        self._removed: set[BlockHash] = set()
        self._has_news = asyncio.Event()

    def stored(self, sequence: Sequence, start: int) -> None:
        hashes = sequence.hashes[start : sequence.num_published]
        self._stored.update(hashes)
        self._removed.difference_update(hashes)
        self._has_news.set()

    def removed(self, hashes: list[BlockHash]) -> None:
        """These wait for the next store. A full pool evicts at every step, and that is not news."""
        self._removed.update(hashes)
        self._stored.difference_update(hashes)

    async def run(self, send: Send) -> None:
        self._stored = self._feed.hashes()
        self._feed.listeners.append(self)
        try:
            while True:
                self._has_news.clear()
                self._send(send)
                await asyncio.sleep(_PAUSE_S)
                await self._has_news.wait()
        finally:
            self._feed.listeners.remove(self)

    def _send(self, send: Send) -> None:
        stored, removed = b"".join(self._stored), b"".join(self._removed)
        self._stored, self._removed = set(), set()
        for start in range(0, max(len(stored), len(removed), 1), _MOST_BYTES):
            part = slice(start, start + _MOST_BYTES)
            send(msgspec.to_builtins(CacheChanges(stored=stored[part], removed=removed[part])))


class KvEvents:
    """For Dynamo's stock KV router, which matches by tokens and takes our hashes only as names."""

    def __init__(self, endpoint: Any, block_size: int) -> None:
        self._block_size = block_size
        # As NVIDIA's workers do, it keeps an index from which a router recovers what it missed.
        self._publisher = dynamo.KvEventPublisher(
            endpoint, kv_block_size=block_size, enable_local_indexer=True
        )

    def stored(self, sequence: Sequence, start: int) -> None:
        size, end = self._block_size, sequence.num_published
        self._publisher.publish_stored(
            sequence.tokens[start * size : end * size],
            [size] * (end - start),
            [*map(_name_of, sequence.hashes[start:end])],
            _name_of(sequence.hashes[start - 1]) if start else None,
            cache_salt=sequence.cache_salt,
        )

    def removed(self, hashes: list[BlockHash]) -> None:
        self._publisher.publish_removed([*map(_name_of, hashes)])


def _name_of(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[:8], signed=True)
