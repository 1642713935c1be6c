"""Requests go to the worker that has their prefix, and a wrong guess changes no token."""

import asyncio
import os
import signal

import pytest

from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

BLOCK = 16
SETTINGS = {"block_size": BLOCK, "kv_blocks": 64, "prefix_caching": True}
HEARD_S = 0.7  # by when every worker has sent a heartbeat


@pytest.fixture(scope="module")
def hybrid(tiny_model):
    with cluster(tiny_model, "1P+2A", **SETTINGS) as running:
        yield running


async def computed(served, *prompts, max_tokens=4, **options):
    """Prompt tokens that each worker computes for these, one after the other, and the answers."""
    before = [worker.prefill_tokens for worker in (await served.look()).workers]
    answers = [await served.complete(prompt, max_tokens, **options) for prompt in prompts]
    after = [worker.prefill_tokens for worker in (await served.look()).workers]
    return [late - early for early, late in zip(before, after, strict=True)], answers


async def test_a_hybrid_sends_a_new_turn_straight_to_the_worker_that_holds_the_conversation(
    hybrid, same
):
    for user in range(4):  # whichever worker's turn it is
        prompt = prompt_of(10 * BLOCK, seed=user)
        first = await hybrid.complete(prompt, 2 * BLOCK + 1)
        await asyncio.sleep(HEARD_S)
        prompt += first.ids + prompt_of(5)
        transfers = hybrid.total("transfers_done")
        counts, [second] = await computed(hybrid, prompt)
        assert counts[0] == 0 and sorted(counts[1:]) == [0, 6]
        assert hybrid.total("transfers_done") == transfers
        await same(second, prompt, 4)


async def test_another_salt_is_not_drawn_to_a_cache(hybrid):
    prompt = prompt_of(4 * BLOCK + 1, seed="salted")
    for salt, expected in (("a", len(prompt)), ("b", len(prompt)), ("a", 1), ("b", 1)):
        counts, _ = await computed(hybrid, prompt, max_tokens=1, nvext={"cache_salt": salt})
        assert sum(counts) == expected


async def test_a_stale_index_costs_time_and_changes_no_token(hybrid, same):
    """For seconds the router counts on what it has sent, which a small pool evicts sooner."""
    prompt = prompt_of(20 * BLOCK + 1, seed="evicted")
    await hybrid.complete(prompt, 1)
    others = [prompt_of(30 * BLOCK, seed=f"other {index}") for index in range(12)]
    await asyncio.gather(*(hybrid.complete(each, 1) for each in others))
    counts, [again] = await computed(hybrid, prompt, max_tokens=8)
    assert sum(counts) > BLOCK
    await same(again, prompt, 8)
    await hybrid.clean()


async def test_a_restarted_router_learns_what_the_workers_have(hybrid):
    prompts = [prompt_of(3 * BLOCK + 1, seed=f"kept {index}") for index in range(5)]
    await computed(hybrid, *prompts, max_tokens=1)
    [router] = [each for each in hybrid.status().processes if each.name == "router"]
    os.kill(router.pid, signal.SIGKILL)
    while router in (await hybrid.look()).processes:
        await asyncio.sleep(0.05)
    await hybrid.clean()
    counts, _ = await computed(hybrid, *reversed(prompts), max_tokens=1)
    assert sum(counts) == len(prompts)
