import numpy as np
import pytest

from splitserve.engine.runner import KvMemory
from splitserve.runtime.transfer import KvAgent, TransferFailed


@pytest.fixture
def pools(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    source = np.random.default_rng(0).integers(1, 256, (512, 4096), np.uint8)
    target = np.zeros_like(source)
    owner, reader = (KvAgent(KvMemory(p.ctypes.data, *p.shape, "uint8")) for p in (source, target))
    reader.add_peer(owner.describe())
    yield source, target, owner, reader
    reader.close()
    owner.close()


def test_a_long_prompt_from_a_fragmented_pool_takes_one_descriptor_a_block(pools):
    source, target, owner, reader = pools
    rng, agent, counts = np.random.default_rng(1), reader._agent, []
    remote, local = rng.permutation(512)[:300].tolist(), rng.permutation(512)[:300].tolist()

    class Counting:
        def createXferReq(self, operation, ours, theirs, *rest):
            counts.append((ours.descCount(), theirs.descCount()))
            return agent.createXferReq(operation, ours, theirs, *rest)

        def __getattr__(self, name):
            return getattr(agent, name)

    reader._agent = Counting()
    reader.read(owner.name, local, remote, timeout_s=20)
    assert counts == [(300, 300)]
    assert (target[local] == source[remote]).all()
    assert not np.delete(target, local, axis=0).any()


def test_a_block_outside_the_pool_is_not_read(pools):
    _, target, owner, reader = pools
    with pytest.raises(TransferFailed):
        reader.read(owner.name, [0], [512], timeout_s=20)
    assert not target.any()
