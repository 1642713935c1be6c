"""Both routers send a prompt to the worker whose host memory has it, which takes a load's time."""

import asyncio
import subprocess
import sys
import time

import psutil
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
_LOOK_UP = """
import asyncio, os, sys
from splitserve.runtime.dynamo_adapter import Runtime
from splitserve.runtime.dynamo_indexes import KvEventIndex

async def main(path, block_size, *prompt):
    runtime = Runtime()
    index = await asyncio.to_thread(KvEventIndex, runtime.endpoint(path), int(block_size))
    while not any(best := max((await index.match([*map(int, prompt)], None)).values(), default=())):
        await asyncio.sleep(0.05)
    print(*best, flush=True)
    os._exit(0)

asyncio.run(main(*sys.argv[1:]))
"""


def indexed(served, prompt):
    """Its blocks with the host's and without, as our router reads them from vLLM's events."""
    network = served.deployment.network
    words = (f"{network.worker_namespace}.backend.generate", BLOCK, *prompt)
    settings = psutil.Process(served.workers()[0].pid).environ()
    command = [sys.executable, "-c", _LOOK_UP, *map(str, words)]
    return subprocess.check_output(command, env=settings, text=True, timeout=30).split()[-2:]


def slowly_loading(keys):
    """A load takes 0.1 ms a token, which shows, and still beats computing."""
    [group] = resolve(Spec(model=MODEL, **keys), parse_layout("2A")).groups
    return (replace(group, costs=replace(group.costs, host_token_ms=0.1, prefill_token_ms=0.15)),)


@pytest.mark.parametrize("router", [{}, {"router": "dynamo", "stock_mode": "kv"}], ids=str)
async def test_a_prompt_that_only_host_memory_has_is_loaded_where_it_is(router):
    prompts = [prompt_of(8 * BLOCK + 1, seed) for seed in range(7)]
    with cluster(MODEL, "2A", groups=slowly_loading(KEYS | router), **KEYS, **router) as served:

        def ask(prompt):
            return served.complete(prompt, 1, cache_salt=None if prompt is prompts[0] else "s")

        await asyncio.gather(*map(ask, prompts))
        # Each of these fills a pool.
        while min(worker.prompt_tokens for worker in (await served.look()).workers) < 2040:
            await asyncio.gather(
                *(served.complete(prompt_of(2040, time.time() + n), 1) for n in (0, 1))
            )
        await asyncio.sleep(0.6)
        if router:
            assert indexed(served, prompts[0]) == ["8", "0"]
        for prompt in reversed(prompts):
            started = time.monotonic()
            await ask(prompt)
            assert time.monotonic() - started > 8 * BLOCK * 0.1 / 1000
        assert served.total("host_cached_tokens") == served.total("cached_tokens") == 7 * 8 * BLOCK
        await served.clean()
