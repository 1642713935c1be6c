"""Dynamo's KV router drives our workers, which makes it a fair peer."""

import asyncio

import pytest

from splitserve.config.spec import Spec
from splitserve.config.stock_settings import read_stock_settings
from splitserve.errors import BadInput
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

EMULATED = {"device": "h100", "devices": 4, "backend": "emulated", "block_size": 32}
HEARD_S = 0.3


async def computed(served, prompt, **options):
    """The prompt tokens that each worker computes for it."""
    before = [worker.prefill_tokens for worker in (await served.look()).workers]
    assert (await served.complete(prompt, 3, **options)).usage == (len(prompt), 3)
    after = [worker.prefill_tokens for worker in (await served.look()).workers]
    await asyncio.sleep(HEARD_S)
    return [late - early for early, late in zip(before, after, strict=True)]


async def test_conditional_disaggregation_follows_our_workers_events_and_salts():
    keys = {"router": "dynamo", "stock_mode": "kv-conditional"}
    keys["stock_settings"] = ("conditional_disagg_eff_isl_threshold=100",)
    with cluster("llama2-70b", "1P+3A", **EMULATED, **keys) as served:
        for user in range(4):
            prompt, salted = prompt_of(640, seed=user), {"nvext": {"cache_salt": f"s{user % 2}"}}
            assert await computed(served, prompt, **salted) == [640, 0, 0, 0]
            prompt += prompt_of(64)
            on_prefill, *on_decode = await computed(served, prompt, **salted)
            assert (on_prefill, sorted(on_decode)) == (0, [0, 0, 64])
        assert await computed(served, prompt) == [704, 0, 0, 0]
        assert await computed(served, prompt + prompt_of(128), **salted) == [192, 0, 0, 0]
        await served.clean()


async def test_conditional_disaggregation_relieves_a_busy_prefill_pool_with_no_cache():
    keys = {"router": "dynamo", "stock_mode": "kv-conditional", "prefix_caching": False}
    busy = "conditional_disagg_prefill_busy_threshold=1"
    keys["stock_settings"] = ("conditional_disagg_policy=prefill_load", busy)
    with cluster("llama2-70b", "1P+1A", max_num_tokens=2048, **EMULATED, **keys) as served:
        assert await computed(served, prompt_of(1500)) == [1500, 0]
        answers = []
        for seed in range(12):  # requests that come at one instant would all find it idle
            answers.append(served.begin(prompt_of(1500, seed), 2)[0])
            await asyncio.sleep(0.02)
        await asyncio.gather(*answers)
        assert 0 < served.total("prefill_tokens", "aggregated") <= 11 * 1500


@pytest.mark.parametrize(
    ("mode", "setting", "words"),
    [
        ("kv", "prefill_load_scale", "key=value"),
        ("kv", "speed=2", "one of the keys"),
        ("kv", "prefill_load_scale=-1", ">= 0"),
        ("kv", "prefill_load_scale=nan", ">= 0"),
        ("round-robin", "prefill_load_scale=2", "--stock-mode kv or"),
        ("load-aware", "overlap_score_credit=2", "--stock-mode kv or kv-conditional"),
        ("kv-conditional", "conditional_disagg_policy=prefill_load", "busy_threshold too"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(mode, setting, words):
    spec = Spec(model="llama2-70b", router="dynamo", stock_mode=mode, stock_settings=(setting,))
    with pytest.raises(BadInput, match=words):
        read_stock_settings(spec)
