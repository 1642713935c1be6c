import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from harness.plan.simulator.queries import Queries
from harness.plan.simulator.run import simulate
from splitserve.config.deployment import (
    EngineSettings,
    Scheduling,
    WorkerGroup,
)
from splitserve.config.layout import parse_layout
from splitserve.policy.step_costs import StepCosts
from tests.harness.plan.simulator.comparison import (
    BOUNDS,
    COSTS,
    LAYOUTS,
    cluster,
    simulate_both,
)


def compare(
    layout, seed, max_output=30, count=40, concurrency=None, may_refuse=False, gaps_ms=None
):
    rng = np.random.default_rng(seed)
    queries = Queries(
        np.cumsum(rng.exponential(rng.choice(gaps_ms or [1, 15, 100]), count)),
        rng.integers(1, 30, count, dtype=np.int32),
        rng.integers(1, max_output, count, dtype=np.int32),
    )
    groups = cluster(layout, rng, int((queries.prompt_lens + queries.output_lens).max()))
    return simulate_both(groups, queries, concurrency, may_refuse)


@settings(max_examples=200)
@given(st.sampled_from(LAYOUTS), st.integers(0, 2**32), st.sampled_from([None, None, 1, 7]))
def test_every_token_comes_when_the_real_scheduler_gives_it(layout, seed, concurrency):
    compare(layout, seed, concurrency=concurrency)


def test_the_comparison_reaches_preempted_hand_offs_and_both_hybrid_routes():
    closed = [compare("2P+1D", seed, concurrency=7) for seed in range(12)]
    split = [each.workers["num_preemptions"].sum() for each in closed]
    local = [compare("1P+1A", seed).workers["num_local"].sum() for seed in range(12)]
    assert max(split) > 5
    assert any(5 < count < 35 for count in local)


@pytest.mark.parametrize("layout", ["2A", "1P+2D", "1P+1A", "1Pdep2+1Ddep3"])
def test_the_simulator_refuses_the_very_requests_that_the_router_does(layout):
    refused = [
        np.isinf(compare(layout, seed, count=120, may_refuse=True).ttft_ms).sum()
        for seed in range(8)
    ]
    assert any(5 < count < 115 for count in refused)


@pytest.mark.parametrize("layout", ["1A", "2A", "1P+2D", "1P+1A"])
def test_long_answers_end_on_time_though_their_steps_are_skipped(layout):
    for seed in range(6):
        compare(layout, seed, max_output=500, count=5, gaps_ms=[50, 2000])


def test_answers_longer_than_the_ring_of_buckets_end_on_time():
    compare("1A", seed=3, max_output=3000, count=6)


def alone(layout, scheduling=None, holds=False, costs=COSTS, concurrency=None, **engine):
    """TTFT and whole latency of the second of two requests, the first being a long one."""
    engine = {"max_batch_size": 8, "max_num_tokens": 64, "num_blocks": 100} | engine
    settings = EngineSettings(
        max_seq_len=400, block_size=4, scheduling=scheduling or Scheduling(), **engine
    )
    groups = tuple(
        WorkerGroup(pool=pool, engine=settings, costs=costs, holds_first_token=holds)
        for pool in parse_layout(layout).pools
    )
    queries = Queries(np.array([0.0, 50]), np.full(2, 10, np.int32), np.array([99, 21], np.int32))
    outcome = simulate(groups, BOUNDS, queries, concurrency=concurrency)
    return outcome.ttft_ms[1], outcome.latency_ms[1]


FLAT = StepCosts(
    token_counts=(1, 1000),
    dense_ms=(7, 7),
    pair_ms=0,
    context_token_ms=0,
    request_ms=0,
    transfer_base_ms=2,
    transfer_token_ms=0,
)


def test_a_hand_off_waits_for_blocks_then_for_a_step_and_for_one_more_if_steps_overlap():
    # Prefill ends at 57. Decode's steps end at 58, 65, 72 and so on.
    assert alone("1P+1D", costs=FLAT) == (7, 15 + 20 * 7)
    assert alone("1P+1D", Scheduling(overlaps_steps=True), costs=FLAT) == (7, 22 + 20 * 7)


def test_holding_the_first_token_moves_the_wait_for_the_kv_into_ttft():
    assert alone("1P+1D", holds=True, costs=FLAT) == (10, 15 + 20 * 7)
    assert alone("1P+1D", Scheduling(resamples_first_token=True), costs=FLAT) == (22, 22 + 20 * 7)


def test_drafts_that_are_kept_save_steps():
    ttft_ms, latency_ms = alone("1A", costs=FLAT, num_drafts=1, acceptance=0.25)
    assert latency_ms - ttft_ms == 16 * 7


def test_a_prompt_on_an_attention_dp_worker_has_only_its_ranks_budget():
    assert alone("1Adep4", costs=FLAT, max_num_tokens=16, num_blocks=400)[0] == 6 + 3 * 7


def test_the_way_to_the_first_worker_is_part_of_ttft():
    costs = structs.replace(FLAT, ingress_base_ms=3, ingress_token_ms=0.1)
    assert alone("2A", costs=costs)[0] == pytest.approx(11)
    assert alone("1A", costs=costs, concurrency=1)[0] == pytest.approx(11)


def test_delivery_delays_an_answers_end_unless_its_first_token_is_its_last():
    groups = cluster("1A", np.random.default_rng(0), 64)
    queries = Queries(np.array([0.0, 1]), np.full(2, 10, np.int32), np.array([1, 5], np.int32))
    prompt, delayed = (simulate(groups, BOUNDS, queries, delivery_ms=ms) for ms in (0, 900))
    assert list(delayed.ttft_ms) == list(prompt.ttft_ms) and delayed.num_late_tpot == 1
    assert delayed.latency_ms - prompt.latency_ms == pytest.approx([0, 900])


def test_a_client_that_holds_queries_back_sends_one_as_another_ends():
    engine = EngineSettings(
        max_batch_size=8, max_num_tokens=64, max_seq_len=64, block_size=4, num_blocks=100
    )
    groups = (WorkerGroup(pool=parse_layout("1A").decode, engine=engine, costs=COSTS),)
    queries = Queries(np.zeros(3), np.full(3, 10, np.int32), np.full(3, 5, np.int32))
    latency_ms = simulate(groups, BOUNDS, queries, max_in_flight=1).latency_ms
    assert latency_ms == pytest.approx(latency_ms[0] * np.array([1, 2, 3]))
