"""Both routers send a prompt to the worker whose host memory has it, which takes a load's time."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from harness.resolve import resolve
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

MODEL, BLOCK = "llama3.1-8b", 32
KEYS = {"device": "h100", "devices": 2, "backend": "emulated", "block_size": BLOCK}
KEYS |= {"max_seq_len": 2048, "kv_blocks": 64, "host_cache_gb": 4.0}


def slowly_loading(keys):
    """A load takes 0.1 ms a token, which shows, and still beats computing."""
    [group] = resolve(Spec(model=MODEL, **keys), parse_layout("2A")).groups
    return (replace(group, costs=replace(group.costs, host_token_ms=0.1, prefill_token_ms=0.15)),)


@pytest.mark.parametrize("router", [{}, {"router": "dynamo", "stock_mode": "kv"}], ids=str)
async def test_a_prompt_that_only_host_memory_has_is_loaded_where_it_is(router):
    prompts, salted = [prompt_of(8 * BLOCK + 1, seed) for seed in range(7)], {"cache_salt": "s"}
    with cluster(MODEL, "2A", groups=slowly_loading(KEYS | router), **KEYS, **router) as served:
        await asyncio.gather(*(served.complete(each, 1, nvext=salted) for each in prompts))
        # Each of these fills a pool.
        while min(worker.prompt_tokens for worker in (await served.look()).workers) < 2040:
            await asyncio.gather(
                *(served.complete(prompt_of(2040, time.time() + n), 1) for n in (0, 1))
            )
        await asyncio.sleep(0.6)
        for prompt in reversed(prompts):
            started = time.monotonic()
            await served.complete(prompt, 1, nvext=salted)
            assert time.monotonic() - started > 8 * BLOCK * 0.1 / 1000
        assert served.total("host_cached_tokens") == served.total("cached_tokens") == 7 * 8 * BLOCK
        await served.clean()
