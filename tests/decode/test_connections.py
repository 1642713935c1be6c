"""Connections to a prefill worker, over real NIXL agents."""

import numpy as np
import pytest

from decode.connections import PeerConnections
from splitserve.engine.runner import KvMemory
from splitserve.runtime.transfer import KvAgent, TransferFailed

PREFILL_ID = 7


@pytest.fixture
def link():
    """The connections of a decode worker, and a function that reads a block through a peer name."""
    source, target = np.full(64, 9, np.uint8), np.zeros(64, np.uint8)
    prefill, decode = (
        KvAgent(KvMemory(address=pool.ctypes.data, num_blocks=1, block_bytes=64, dtype="uint8"))
        for pool in (source, target)
    )
    connections = PeerConnections(decode)
    connections.add(PREFILL_ID, prefill.describe())

    def read(peer_name):
        target[:] = 0
        decode.read(peer_name, [0], [0], 30)
        return set(target)

    yield connections, read
    decode.close()
    prefill.close()


async def test_a_failed_read_leaves_the_connection_to_the_reads_under_way(link):
    connections, read = link
    name = await connections.begin_read(PREFILL_ID)
    await connections.begin_read(PREFILL_ID)
    await connections.end_read(PREFILL_ID, failed=True)
    assert read(name) == {9}
    await connections.end_read(PREFILL_ID, failed=True)
    with pytest.raises(TransferFailed):
        read(name)
    assert read(await connections.begin_read(PREFILL_ID)) == {9}


async def test_a_worker_that_has_left_is_forgotten_only_after_its_last_read(link):
    connections, read = link
    name = await connections.begin_read(PREFILL_ID)
    await connections.forget(PREFILL_ID)
    assert read(name) == {9}
    await connections.end_read(PREFILL_ID, failed=False)
    await connections.forget(PREFILL_ID)
    assert not connections.known()
    with pytest.raises(TransferFailed):
        read(name)
