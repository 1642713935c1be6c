"""Whatever dies or freezes, the client gets the same tokens."""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

from splitserve.errors import RunFailed
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import HASTY, cluster, until

PROMPT = prompt_of(40)
SAMPLING = {"greedy": {}, "seeded": {"temperature": 1, "seed": 11}}


@pytest.fixture(scope="module")
def pairs(tiny_model):
    with cluster(tiny_model, "2P+2D", deadlines=HASTY, faults=True) as running:
        yield running


def pids(cluster):
    status = cluster.status()
    return {each.name: each.pid for each in (*status.workers, *status.processes)}


def busy(cluster, role):
    [worker] = [worker for worker in cluster.workers(role) if worker.in_flight or worker.leases]
    return worker


async def replaced(cluster, name, pid):
    while pids(cluster)[name] in (pid, None):
        await asyncio.sleep(0.05)
    await cluster.whole()


@pytest.mark.parametrize(
    ("sampling", "blow"),
    [("greedy", signal.SIGKILL), ("seeded", signal.SIGKILL), ("seeded", signal.SIGSTOP)],
)
async def test_a_stream_resumes_exactly_when_its_decode_worker_fails(pairs, same, sampling, blow):
    before = pairs.status().router.migrations
    with pairs.fault("slow"):
        task, completion = pairs.begin(PROMPT, 40, **SAMPLING[sampling])
        await until(lambda: len(completion.ids) >= 10)
        with pairs.fault("hold-decode-step"):
            victim = busy(pairs, "decode")
            os.kill(victim.pid, blow)
    assert len((await task).ids) == 40
    await same(completion, PROMPT, 40, **SAMPLING[sampling])
    assert pairs.status().router.migrations > before
    await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_prefill_failing_during_a_transfer_stops_no_stream(pairs, same, blow):
    with pairs.fault("slow"):
        others = [pairs.begin(prompt_of(5, seed), 400) for seed in range(2)]
        await until(lambda: all(len(flowing.ids) > 1 for _, flowing in others))
        with pairs.fault("hold-read"):
            task, held = pairs.begin(PROMPT, 10)
            await pairs.held_at("read")
            victim = busy(pairs, "prefill")
            os.kill(victim.pid, blow)
            seen = [len(flowing.ids) for _, flowing in others]
            await until(lambda: all(len(o[1].ids) > n for o, n in zip(others, seen, strict=True)))
            assert len(held.ids) <= 1
    await same(await task, PROMPT, 10)
    for seed, (other, _) in enumerate(others):
        await same(await other, prompt_of(5, seed), 400)
    await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


@pytest.mark.parametrize("point", ["prefill-step", "claim", "read"])
async def test_a_worker_killed_in_each_early_phase_loses_nothing(pairs, same, point):
    with pairs.fault(f"hold-{point}"):
        task, _ = pairs.begin(PROMPT, 10)
        pid = await pairs.held_at(point)
        [name] = [name for name, each in pids(pairs).items() if each == pid]
        os.kill(pid, signal.SIGKILL)
    await same(await task, PROMPT, 10)
    await replaced(pairs, name, pid)
    await pairs.clean()


async def test_a_frozen_engine_loop_stops_being_ready_and_is_replaced(pairs, same):
    with pairs.fault("slow"):
        task, completion = pairs.begin(PROMPT, 200)
        await until(lambda: len(completion.ids) > 2)
        victim = busy(pairs, "decode")
        with pairs.fault(f"hang-{victim.pid}"):
            await until(lambda: any(worker.state == "stalled" for worker in pairs.workers()))
            assert not pairs.status().ready
    await same(await task, PROMPT, 200)
    await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


async def test_restarted_workers_rejoin_under_load_and_nothing_else_restarts(pairs, reference):
    expected, before = await reference.complete(PROMPT, 30), pids(pairs)
    identities, done = {worker.instance_id for worker in pairs.workers()}, asyncio.Event()

    async def load():
        while not done.is_set():
            assert await pairs.complete(PROMPT, 30) == expected
            await asyncio.sleep(0.03)

    loads = asyncio.gather(load(), load())
    for name in ("prefill-0", "prefill-0", "prefill-0", "decode-0"):
        os.kill(pid := pids(pairs)[name], signal.SIGKILL)
        await replaced(pairs, name, pid)
        [worker] = [worker for worker in pairs.workers() if worker.name == name]
        assert worker.instance_id not in identities
        identities.add(worker.instance_id)
    await until(lambda: pairs.workers("prefill")[0].state == "ready")
    while not (await pairs.look()).workers[-2].transfers_done:
        await asyncio.sleep(0.05)
    done.set()
    await loads
    assert {name for name, pid in pids(pairs).items() if pid != before[name]} == {
        "prefill-0",
        "decode-0",
    }
    await pairs.clean()


async def test_with_no_prefill_worker_left_decode_workers_prefill(pairs, same):
    before, victims = pairs.status().router.local_prefills, pairs.workers("prefill")
    for victim in victims:
        os.kill(victim.pid, signal.SIGSTOP)
    await same(await pairs.complete(PROMPT, 10), PROMPT, 10)
    assert pairs.status().router.local_prefills == before + 1
    for victim in victims:
        await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


@pytest.mark.parametrize("name", ["router", "frontend"])
async def test_serving_resumes_after_the_router_or_frontend_is_killed(pairs, reference, name):
    expected = await reference.complete(PROMPT, 300)
    with pairs.fault("slow"):
        task, completion = pairs.begin(PROMPT, 300)
        await until(lambda: len(completion.ids) > 2)
        os.kill(pid := pids(pairs)[name], signal.SIGKILL)
    [outcome] = await asyncio.gather(task, return_exceptions=True)
    assert outcome == expected or isinstance(outcome, Exception)
    assert completion.ids == expected.ids[: len(completion.ids)]
    await replaced(pairs, name, pid)
    await pairs.clean()


async def test_a_worker_that_drops_out_of_discovery_is_restarted(pairs):
    victim = pairs.workers("decode")[0]
    discovery = Path(psutil.Process(victim.pid).environ()["DYN_FILE_KV"])
    entries = list(discovery.rglob(f"*{victim.instance_id:x}*"))
    assert entries
    for entry in entries:
        entry.unlink()
    await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


async def test_sigterm_drains_a_worker(pairs, same):
    before = pairs.status().router.migrations
    with pairs.fault("slow"):
        task, completion = pairs.begin(PROMPT, 100)
        await until(lambda: len(completion.ids) > 2)
        victim = busy(pairs, "decode")
        os.kill(victim.pid, signal.SIGTERM)
        await same(await task, PROMPT, 100)
    assert pairs.status().router.migrations == before
    await replaced(pairs, victim.name, victim.pid)
    await pairs.clean()


async def test_a_benchmark_fails_rather_than_measure_another_layout(tiny_model):
    with cluster(tiny_model, "1P+1D", benchmark=True) as measured:
        os.kill(measured.workers("prefill")[0].pid, signal.SIGKILL)
        await until(lambda: measured.workers("prefill")[0].state == "down")
        with pytest.raises(Refused, match="503"):
            await measured.complete(PROMPT, 10)
        with pytest.raises(RunFailed, match="prefill-0 died"):
            measured.running.check()
        assert measured.total("prefill_tokens", "decode") == 0
