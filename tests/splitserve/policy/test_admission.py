"""Admission, with steps of 10 ms plus 1 ms a token."""

import numpy as np
import pytest
from msgspec import structs

from router.workers.load import Load
from splitserve.config.deployment import AdmissionLimits, Bounds
from splitserve.errors import Overloaded
from splitserve.policy.admission import Admission, PoolLoad
from splitserve.policy.step_costs import StepCosts
from tests.deploy.deployments import deployment_of

COSTS = StepCosts(
    token_counts=(0, 1000),
    dense_ms=(10, 1010),
    pair_ms=0,
    context_token_ms=0,
    request_ms=0,
    transfer_base_ms=0,
    transfer_token_ms=0,
)
NONE = PoolLoad([])
PLANNED = AdmissionLimits(
    qps=10, ttft_limit_ms=2000, tpot_limit_ms=40, ttft_ceiling_ms=6000, tpot_ceiling_ms=80
)


def admission(layout, tpot_ms=50, limits=None, **engine):
    engine = {"max_batch_size": 128, "max_num_tokens": 512, "num_blocks": 10_000} | engine
    deployment = deployment_of(layout, engine=engine, bounds=Bounds(5000, tpot_ms))
    groups = [structs.replace(group, costs=COSTS) for group in deployment.groups]
    groups[-1] = structs.replace(groups[-1], admission=limits)
    return Admission(structs.replace(deployment, groups=tuple(groups)))


def decoding(count, num_workers=1, slowdown=1.0):
    """Steps take 10 + `count` ms, and one more with the next request."""
    return PoolLoad([Load(0, 100 * count, count)] * num_workers, slowdown)


def refusals(rule, qps, pool, count=2000, start_s=0.0, prompts=(64,), **more):
    """The numbers of the refused ones, of Poisson arrivals that all meet the same backlog."""
    times_s = start_s + np.cumsum(np.random.default_rng(1).exponential(1 / qps, count))
    refused = []
    for number, now_s in enumerate(times_s):
        try:
            rule.check(now_s, prompts[number % len(prompts)], 100, NONE, pool, **more)
        except Overloaded:
            refused.append(number)
    return refused


def test_the_planned_rate_is_never_refused_though_the_backlog_is_over_its_limit():
    assert not refusals(admission("1A", limits=PLANNED), 10, decoding(50), count=10_000)


@pytest.mark.parametrize(("qps", "within"), [(30, 60), (13, 1000)])
def test_an_overload_is_refused_once_it_shows_and_only_over_the_limit(qps, within):
    refused = refusals(admission("1A", limits=PLANNED), qps, decoding(50))
    assert refused == list(range(refused[0], 2000)) and refused[0] < within
    assert not refusals(admission("1A", limits=PLANNED), qps, decoding(20))


def test_an_overload_ends():
    rule = admission("1A", limits=PLANNED)
    assert refusals(rule, 30, decoding(50), count=300)
    assert not refusals(rule, 9, decoding(20), count=200, start_s=11)
    assert not refusals(rule, 9, decoding(50), start_s=40)


def test_a_few_refusals_after_a_stall_do_not_keep_an_overload_going():
    rule = admission("1A", limits=PLANNED)
    assert not refusals(rule, 9, decoding(20), count=200)
    assert refusals(rule, 9, decoding(90), count=1, start_s=25)
    refused = []
    for number in range(600):  # one in fifty meets a backlog over the limit
        pool = decoding(20 if number % 50 else 50)
        refused += [number] * len(refusals(rule, 1000, pool, count=1, start_s=26 + number / 9))
    assert refused and max(refused) < 200


def test_heavier_traffic_than_planned_is_held_to_the_limit_once_it_has_passed_the_ceiling():
    rule = admission("1A", limits=PLANNED)
    assert refusals(rule, 5, decoding(90), count=1) == [0]
    assert len(refusals(rule, 5, decoding(50), count=200, start_s=1)) == 200


def test_the_planned_rate_follows_the_workers_that_are_there_and_the_routers_that_share_them():
    def is_refused(qps, num_workers, **more):
        return bool(
            refusals(admission("2A", limits=PLANNED), qps, decoding(50, num_workers), **more)
        )

    assert not is_refused(9, 2) and is_refused(9, 1)
    assert not is_refused(27, 6) and is_refused(27, 6, num_routers=3)
    assert not is_refused(9, 6, num_routers=3)


def test_a_closed_loop_is_admitted_up_to_its_concurrency():
    rule = admission("1A", limits=structs.replace(PLANNED, qps=0, concurrency=2000))
    assert not refusals(rule, 1000, decoding(1999), count=50)
    assert refusals(rule, 1000, decoding(2000), count=1, start_s=1)


def test_a_verdict_does_not_depend_on_the_requests_own_size():
    def verdicts(prompt):
        found = []
        for queued in range(0, 4000, 20):
            rule, pool = admission("1P+1D"), PoolLoad([Load(queued, 0, 1)])
            rule.check(0.0, 500, 100, PoolLoad([Load()]), decoding(0))
            try:
                rule.check(1.0, prompt, 100, pool, decoding(0))
            except Overloaded as error:
                found.append((queued, error.reason))
        return found

    assert verdicts(10) == verdicts(3000) and 0 < len(verdicts(10)) < 200


def test_an_idle_deployment_refuses_nothing():
    admission("1A", tpot_ms=1).check(0.0, 2000, 16, NONE, PoolLoad([Load()]))


def test_bounds_that_no_load_can_meet_do_not_stop_all_batching():
    assert not refusals(admission("1A", tpot_ms=5), 1, decoding(2), count=5)
    assert refusals(admission("1A", tpot_ms=5), 1, decoding(20), count=5)


def test_without_limits_the_bounds_decide_and_slow_workers_admit_less():
    assert not refusals(admission("1A"), 100, decoding(37), count=50)
    assert not refusals(admission("1A"), 100, decoding(37, slowdown=1.03), count=50)
    assert len(refusals(admission("1A"), 1, decoding(40), count=50)) == 50
    assert len(refusals(admission("1A"), 1, decoding(20, slowdown=2), count=50)) == 50


def test_prompts_that_a_worker_was_just_given_count_against_tpot():
    def check(num_prompts):
        rule = admission("1A", tpot_ms=100)
        for _ in range(num_prompts):
            rule.check(0.0, 64, 16, NONE, PoolLoad([Load()]))
            rule.record_local_prefill(64)
        load = Load(64 * num_prompts, 64 * num_prompts, num_prompts)
        rule.check(0.0, 64, 16, NONE, PoolLoad([load]))

    check(8)
    with pytest.raises(Overloaded, match="TPOT"):
        check(20)


def test_the_wait_for_a_place_in_a_full_batch_counts_against_tpot():
    def check(count):
        rule = admission("1P+1D", 55, max_batch_size=32)
        rule.check(0.0, 8, 100, PoolLoad([Load()]), decoding(count))

    check(31)
    with pytest.raises(Overloaded, match="TPOT"):
        check(36)
