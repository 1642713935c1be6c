"""The slowdown that the router learns, from the engine's real scheduler run in made-up time."""

import random
from collections import deque
from types import SimpleNamespace

import msgspec
import pytest

from router.workers import call as call_module
from router.workers.call import PromptWork, WorkerCall
from router.workers.handle import WorkerHandle
from router.workers.pool_speed import PoolSpeed
from router.workers.transfer_watch import TransferWatch
from splitserve.engine.ranks import WorkerScheduler
from splitserve.engine.sequence import Sequence
from splitserve.policy.books import WorkerLoad
from splitserve.policy.step_costs import StepCosts
from tests.deploy.deployments import deployment_of

# Flat while the weights' reading bounds a step, and then proportional to its tokens.
COSTS = StepCosts(
    token_counts=(0, 128, 256, 2048),
    dense_ms=(28, 30, 38, 230),
    pair_ms=1e-5,
    context_token_ms=1e-4,
    request_ms=0.2,
    prefill_step_ms=2,
    transfer_base_ms=1,
    transfer_token_ms=0.005,
)
NO_CLIENT = SimpleNamespace(call=lambda *_: SimpleNamespace(stop=lambda: None))


def group_of(layout, **engine):
    costs = msgspec.structs.replace(COSTS, num_drafts=engine.get("num_drafts", 0))
    return msgspec.structs.replace(deployment_of(layout, engine=engine).groups[0], costs=costs)


def holding(in_flight):
    return WorkerLoad(in_flight=in_flight, prompt_tokens=100 * in_flight)


async def learn(monkeypatch, group, qps, prompt, answer, slowdown):
    """The estimates of the last 20 of 40 seconds, under Poisson arrivals of varied lengths."""
    clock, rng, settings = SimpleNamespace(now_s=0.0), random.Random(0), group.engine
    monkeypatch.setattr(call_module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    scheduler, sent, queued = WorkerScheduler(group), {}, {}
    worker, speed, calls, estimates = WorkerHandle(1, NO_CLIENT), PoolSpeed(group, 1), {}, []
    arrivals = deque([0.0])
    while arrivals[-1] < 100:
        arrivals.append(arrivals[-1] + rng.expovariate(qps))

    async def arrive_until(end_s):
        while arrivals[0] <= end_s:
            clock.now_s, length = arrivals.popleft(), rng.randint(prompt // 4, prompt * 7 // 4)
            sequence = Sequence([1] * length, rng.randint(-(-answer // 2), answer * 3 // 2))
            calls[sequence] = WorkerCall(
                worker, speed, {}, PromptWork(length), length * (answer > 1)
            )
            await calls[sequence].__aenter__()
            worker.load.queued_tokens += queued.setdefault(sequence, length)
            scheduler.add(sequence)
        clock.now_s = end_s

    while clock.now_s < 40:
        if not calls:
            await arrive_until(arrivals[0])
        step = scheduler.schedule()
        await arrive_until(clock.now_s + slowdown * group.costs.step_ms(step.work()) / 1000)
        advanced = scheduler.record(step, [1] * len(step.chunks))
        for _ in range(step.gain - 1):
            draft = step.next_draft()
            scheduler.record(draft, [1] * len(draft.chunks))
        for sequence in advanced:
            count, is_last = sequence.num_generated, bool(sequence.finish_reason)
            fresh = count - sent.get(sequence, 0)
            if answer == 1:
                calls[sequence].note_prefilled()
            elif is_last or count == 1 or fresh >= settings.stream_interval:
                calls[sequence].note_tokens(fresh, is_last=is_last)
                sent[sequence] = count
            worker.load.queued_tokens -= queued.pop(sequence, 0)
            if is_last:
                await calls.pop(sequence).__aexit__(None, None, None)
        if clock.now_s > 20:
            estimates.append(speed.slowdown)
    return estimates


@pytest.mark.parametrize(
    ("layout", "interval", "qps", "prompt", "answer", "slowdown"),
    [
        ("1A", 1, 6, 220, 100, 0.7),
        ("1A", 50, 12, 220, 100, 1),
        ("1A", 50, 12, 220, 100, 1.5),
        ("1A", 16, 1.5, 3000, 60, 1),
        ("1A", 16, 1.5, 3000, 60, 1.5),
        ("1P+1D", 1, 45, 220, 1, 1.5),
        ("1P+1D", 1, 3.5, 3000, 1, 0.7),
        ("1P+1D", 1, 3.5, 3000, 1, 1),
    ],
)
async def test_a_busy_workers_slowdown_is_learnt(
    monkeypatch, layout, interval, qps, prompt, answer, slowdown
):
    group = group_of(layout, stream_interval=interval)
    estimates = await learn(monkeypatch, group, qps / slowdown, prompt, answer, slowdown)
    tolerance = 0.03 if slowdown == 1 else 0.07
    assert estimates == pytest.approx([slowdown] * len(estimates), rel=tolerance)


@pytest.mark.parametrize("qps", [1, 10, 25])
async def test_a_prefill_worker_with_time_to_spare_is_not_taken_for_slow(monkeypatch, qps):
    estimates = await learn(monkeypatch, group_of("1P+1D"), qps, 220, 1, 1)
    assert estimates == pytest.approx([1] * len(estimates), rel=0.02)


@pytest.mark.parametrize(("layout", "slowdown"), [("1A", 1.5), ("1Adep4", 1)])
async def test_several_tokens_in_a_step_are_not_taken_for_speed(monkeypatch, layout, slowdown):
    group = group_of(layout, stream_interval=1, num_drafts=3, acceptance=0.7)
    estimates = await learn(monkeypatch, group, 6 / slowdown, 220, 100, slowdown)
    assert estimates == pytest.approx([slowdown] * len(estimates), rel=0.03 * slowdown**2)


def test_one_stall_barely_moves_the_estimate_and_a_lasting_one_is_followed():
    speed = PoolSpeed(group_of("1A"), 1)
    for measured_ms in [500] * 40 + [20_000]:
        speed.observe(measured_ms, 500, 500)
    assert 1 < speed.slowdown < 1.1
    for _ in range(30):
        speed.observe(2500, 500, 500)
    assert speed.slowdown == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize(
    ("waited_ms", "in_flight", "warns"), [(70, 10, False), (400, 10, True), (400, 760, False)]
)
def test_slow_transfers_are_told_from_a_wait_for_a_step_or_a_place(waited_ms, in_flight, warns):
    watch, speed = TransferWatch(), PoolSpeed(group_of("1A"), 1)
    for _ in range(32):
        watch.observe(speed, holding(in_flight), 1000, waited_ms)
    assert bool(watch.warning()) == warns
    for _ in range(32):
        watch.observe(speed, holding(10), 1000, 50)
    assert watch.warning() is None


@pytest.mark.parametrize(("waits_ms", "lag_ms"), [([400] * 32, 15), ([400, 400, 400, 70] * 8, 0)])
def test_a_busy_host_is_not_taken_for_a_slow_link(waits_ms, lag_ms):
    watch, speed = TransferWatch(), PoolSpeed(group_of("1A"), 1)
    for waited_ms in waits_ms:
        watch.observe(speed, holding(10), 1000, waited_ms, lag_ms)
    assert watch.warning() is None
