import pytest

from splitserve.config.deployment import Deadlines
from tests.serving.cluster import cluster


@pytest.fixture(scope="session")
def reference(tiny_model):
    """One undisturbed aggregated worker: what every answer must equal."""
    with cluster(tiny_model, "1A") as running:
        yield running


def small_split(model, **keys):
    """Pools of 24 blocks of 16 tokens. Nothing expires, so what is freed was freed on purpose."""
    never = Deadlines(silence_s=600, frozen_s=600, call_s=600, read_s=600, lease_s=600)
    settings = {"kv_blocks": 24, "block_size": 16, "max_num_tokens": 32}
    return cluster(model, "1P+1D", deadlines=never, faults=True, **settings, **keys)


@pytest.fixture(scope="module")
def split(tiny_model):
    """Each file gets its own, or what it finds cached would depend on the files that ran before."""
    with small_split(tiny_model) as running:
        yield running


@pytest.fixture
def crowded(tiny_model):
    """As for a closed loop, the router holds nothing back, so the workers queue and preempt."""
    with small_split(tiny_model, benchmark=True, concurrency=64) as running:
        yield running


@pytest.fixture
def same(reference):
    """Checks a completion against the reference's: ids, text, finish reason and usage."""

    async def check(completion, prompt, max_tokens, **options):
        assert completion == await reference.complete(prompt, max_tokens, **options)
        assert len(completion.finish_reasons) == 1
        assert completion.usage == (len(prompt), len(completion.ids))

    return check
