"""A client that leaves frees everything, without waiting for a lease to expire."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.serving.client import prompt_of
from tests.serving.cluster import until

# For each phase: where a worker is held, and how many tokens the client has by then.
PHASES = {
    "prefilling": ("prefill-step", 0),
    "handed off": ("claim", 1),
    "in transfer": ("read", 1),
    "decoding": ("decode-step", 1),
}


async def disconnect(*tasks):
    for task in tasks:
        assert not task.done()
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def streams_are_open(cluster):
    """Dynamo may lose a hang-up while it opens a stream. The first token then cancels it."""
    for _ in range(2):
        await asyncio.sleep(0.01)
        async with aiohttp.request("GET", f"{cluster.url}/v1/models") as got:
            await got.read()


async def router_has(cluster, count):
    async with asyncio.timeout(30):
        while (await cluster.look()).router.in_flight != count:
            await asyncio.sleep(0.002)


@pytest.mark.parametrize("phase", PHASES)
async def test_fifty_disconnects_in_a_phase_leak_nothing(split, phase):
    point, num_tokens = PHASES[phase]
    for seed in range(50):
        with split.fault(f"hold-{point}"):
            task, completion = split.begin(prompt_of(70, seed), 200)
            await split.held_at(point)
            await until(lambda got=completion: len(got.ids) >= num_tokens)
            if not num_tokens:
                await streams_are_open(split)
            await disconnect(task)
            await router_has(split, 0)
        await split.clean()
    assert split.total("leases_expired") == 0


async def test_fifty_disconnects_while_queued_cost_no_compute(crowded):
    before = crowded.total("prefill_tokens")
    with crowded.fault("hold-prefill-step"):
        first, _ = crowded.begin(prompt_of(10), 2)
        await crowded.held_at("prefill-step")
        queued = [crowded.begin(prompt_of(70, seed), 200)[0] for seed in range(50)]
        while (await crowded.look()).workers[0].queued < 50:
            await asyncio.sleep(0.01)
        await streams_are_open(crowded)
        await disconnect(*queued)
        while (await crowded.look()).workers[0].queued:
            await asyncio.sleep(0.01)
    await first
    assert crowded.total("prefill_tokens") - before == 10
    await crowded.clean()


async def test_fifty_disconnects_in_the_routers_queue_reach_no_worker(split):
    before = split.total("prefill_tokens")
    with split.fault("hold-prefill-step"):
        first, _ = split.begin(prompt_of(10), 2)
        await split.held_at("prefill-step")
        queued = [split.begin(prompt_of(70, seed), 200)[0] for seed in range(50)]
        await router_has(split, 51)
        assert (await split.look()).router.waiting > 40
        await streams_are_open(split)
        await disconnect(*queued)
        await router_has(split, 1)
        while (seen := await split.look()).workers[0].queued:
            await asyncio.sleep(0.01)
        assert seen.router.waiting == 0
    await first
    assert split.total("prefill_tokens") - before == 10
    await split.clean()


async def test_disconnects_at_any_moment_leak_nothing(split):
    async def leave_after(delay_s, seed):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(split.complete(prompt_of(100, seed), 250), delay_s)

    await asyncio.gather(*(leave_after(0.004 * seed, seed) for seed in range(100)))
    await split.clean()


async def test_bytes_of_a_cancelled_transfer_land_in_nobody_elses_blocks(split, same):
    # A has 19 of the 24 blocks, so B, which needs 13, could be given only A's.
    with split.fault("hold-read"):
        doomed, _ = split.begin(prompt_of(300), 4)
        await split.held_at("read")
        await disconnect(doomed)
        await router_has(split, 0)
        task, _ = split.begin(prompt_of(200), 20)
        await router_has(split, 1)
        assert [worker.blocks_free for worker in split.workers()] == [5, 5]
    await same(await task, prompt_of(200), 20)
    await split.clean()
