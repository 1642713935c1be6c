"""NIXL connections to prefill workers. One is closed only while no read uses it."""

import asyncio
from collections import Counter

from splitserve.runtime.transfer import KvAgent, PeerInfo, TransferFailed


class PeerConnections:
    """Keyed by the prefill worker's instance id."""

    def __init__(self, agent: KvAgent) -> None:
        self._agent = agent
        self._peers: dict[int, PeerInfo] = {}
        self._connected: set[int] = set()
        self._num_reads: Counter[int] = Counter()
        self._closing = asyncio.Lock()

    def known(self) -> set[int]:
        return set(self._peers)

    def add(self, prefill_id: int, peer: PeerInfo) -> None:
        self._peers[prefill_id] = peer

    async def begin_read(self, prefill_id: int) -> str:
        """Connect if need be, and return NIXL's name for the peer. `end_read` must follow."""
        async with self._closing:
            self._num_reads[prefill_id] += 1
        if (peer := self._peers.get(prefill_id)) is None:
            raise TransferFailed("the prefill worker has left")
        if prefill_id not in self._connected:
            await asyncio.to_thread(self._agent.add_peer, peer)
            self._connected.add(prefill_id)
        return peer.name

    async def end_read(self, prefill_id: int, *, failed: bool) -> None:
        """A failure closes the connection unless other reads use it. The next read reopens it."""
        self._num_reads[prefill_id] -= 1
        if failed:
            await self._close_if_idle(prefill_id)

    async def forget(self, prefill_id: int) -> None:
        """The worker has left. While a read from it is under way, this does nothing."""
        if await self._close_if_idle(prefill_id):
            del self._peers[prefill_id], self._num_reads[prefill_id]

    async def _close_if_idle(self, prefill_id: int) -> bool:
        async with self._closing:
            if self._num_reads[prefill_id]:
                return False
            if prefill_id in self._connected:
                self._connected.remove(prefill_id)
                await asyncio.to_thread(self._agent.remove_peer, self._peers[prefill_id].name)
            return True
