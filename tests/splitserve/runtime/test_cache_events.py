"""What a router that follows a worker's cache is told."""

import asyncio

import msgspec

from splitserve.engine.block_hashes import HASH_BYTES, split_hashes
from splitserve.engine.cache_feed import CacheFeed
from splitserve.runtime import cache_events
from splitserve.runtime.messages import CacheChanges
from tests.splitserve.engine.test_prefix_cache import caching, serve


async def test_a_router_that_joins_late_follows_stores_and_evictions(monkeypatch):
    monkeypatch.setattr(cache_events, "_PAUSE_S", 0)
    monkeypatch.setattr(cache_events, "_MOST_BYTES", 2 * HASH_BYTES)
    scheduler, index = caching(num_blocks=7, host_blocks=10), {"GPU": set(), "CPU": set()}
    feed = CacheFeed(scheduler)

    def take(chunk):
        changes = msgspec.convert(chunk, CacheChanges)
        tier = index["CPU" if changes.on_host else "GPU"]
        tier.update(split_hashes(changes.stored))
        tier.difference_update(split_hashes(changes.removed))

    serve(scheduler, [0] * 13)
    following = asyncio.create_task(cache_events.CacheFollower(feed).run(take))
    # Between two messages a prefix is evicted and stored again, or stored and evicted again.
    for tokens in ([], [1], [2, 3, 0], [4, 5, 6, 4], [7]):
        for token in tokens:
            serve(scheduler, [token] * 13)
        for _ in range(5):
            await asyncio.sleep(0)
        assert all(hashes == feed.hashes(tier) != set() for tier, hashes in index.items())
    following.cancel()
    await asyncio.wait([following])
    assert not feed.listeners
