"""Admission, with steps of 10 ms plus 1 ms a token."""

import msgspec
import pytest

from router.admission import Admission, PoolLoad
from router.answer import Answer
from router.traffic import Traffic
from router.workers.load import Load
from splitserve.config.deployment import Bounds
from splitserve.errors import Overloaded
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
NONE = PoolLoad([], 1)


def admission(layout, tpot_ms, answered, shape, **engine):
    """`answered` has the tokens so far of each request in flight, oldest first."""
    deployment = deployment_of(layout, engine=engine, bounds=Bounds(5000, tpot_ms))
    groups = tuple(msgspec.structs.replace(group, costs=COSTS) for group in deployment.groups)
    traffic = Traffic()
    for count in answered:
        answer = Answer({"token_ids": [1] * shape[0]}, shape[1], lambda chunk: None)
        answer.relay({"token_ids": [1] * count}, None)
        traffic.enter(answer)
    return Admission(msgspec.structs.replace(deployment, groups=groups), traffic)


def test_an_idle_deployment_refuses_nothing():
    admission("1A", 1, [], (64, 16)).check(2000, 16, NONE, PoolLoad([Load()], 1))


def test_queued_prompts_count_against_tpot_before_they_decode():
    def check(num_queued):
        load = Load(64 * num_queued, 64 * num_queued, num_queued)
        admission("1A", 100, [0] * num_queued, (64, 16)).check(64, 16, NONE, PoolLoad([load], 1))

    check(10)
    with pytest.raises(Overloaded, match="TPOT"):
        check(20)


def test_a_full_batch_admits_only_if_a_place_is_about_to_free():
    def check(answered):
        pools = PoolLoad([Load()], 1), PoolLoad([Load(0, 32 * 50, 32)], 1)
        admission("1P+1D", 60, [answered] * 32, (8, 100), max_batch_size=32).check(8, 100, *pools)

    check(95)
    with pytest.raises(Overloaded, match="TPOT"):
        check(5)


def test_slow_workers_admit_less():
    def check(slowdown):
        pool = PoolLoad([Load(0, 640, 10)], slowdown)
        admission("1A", 100, [4] * 10, (64, 16)).check(64, 16, NONE, pool)

    check(1)
    with pytest.raises(Overloaded, match="TPOT"):
        check(2)
