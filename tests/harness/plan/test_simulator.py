import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.plan.simulator.run import Queries, simulate
from splitserve.config.deployment import Bounds, EngineSettings, WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.policy.step_costs import StepCosts
from tests.harness.plan.real_cluster import RealCluster

# Every term differs, so that a step with any other content takes another time.
COSTS = StepCosts(
    token_counts=(1, 8, 32),
    dense_ms=(3.1, 4.3, 11.7),
    pair_ms=0.0113,
    context_token_ms=0.0171,
    request_ms=0.37,
    prefill_step_ms=0.71,
    prefill_token_ms=0.053,
    decode_ms=0.097,
    transfer_base_ms=1.3,
    transfer_token_ms=0.29,
)
BOUNDS = Bounds(ttft_ms=150, tpot_ms=20)
LAYOUTS = ["1A", "3A", "1P+1D", "2P+1D", "2P+3D", "1P+1A", "2P+2A"]


def cluster(layout, rng, longest):
    groups = []
    for pool in parse_layout(layout).pools:
        block_size = int(rng.choice([1, 2, 4, 16]))
        engine = EngineSettings(
            max_batch_size=int(rng.choice([1, 3, 8, 64])),
            max_num_tokens=int(rng.choice([1, 5, 16, 100])),
            max_seq_len=longest,
            block_size=block_size,
            num_blocks=int(-(-longest // block_size) * rng.choice([1, 1.5, 2, 4, 50])),
        )
        groups.append(WorkerGroup(pool=pool, engine=engine, costs=COSTS))
    return tuple(groups)


def compare(layout, seed, max_output=30, count=40):
    rng = np.random.default_rng(seed)
    queries = Queries(
        np.cumsum(rng.exponential(rng.choice([1, 15, 100]), count)),
        rng.integers(1, 30, count, dtype=np.int32),
        rng.integers(1, max_output, count, dtype=np.int32),
    )
    groups = cluster(layout, rng, int((queries.prompt_lens + queries.output_lens).max()))
    real = RealCluster(groups, BOUNDS, queries)
    real.run()
    outcome = simulate(groups, BOUNDS, queries)

    for simulated, times in (
        (outcome.ttft_ms, real.first_token_ms),
        (outcome.latency_ms, real.end_ms),
    ):
        expected = [times[query] for query in range(count)]
        assert simulated + queries.arrivals_ms == pytest.approx(expected, rel=1e-9)
    workers = outcome.workers
    assert list(workers["num_steps"]) == [worker.num_steps for worker in real.workers]
    assert list(workers["num_preemptions"]) == [w.scheduler.num_preemptions for w in real.workers]
    assert list(workers["free_blocks"]) == [w.allocator.num_blocks for w in real.workers]
    return workers


@settings(max_examples=150)
@given(st.sampled_from(LAYOUTS), st.integers(0, 2**32))
def test_every_token_comes_when_the_real_scheduler_gives_it(layout, seed):
    compare(layout, seed)


def test_the_comparison_reaches_preempted_hand_offs_and_both_hybrid_routes():
    split = [compare("2P+1D", seed)["num_preemptions"].sum() for seed in range(12)]
    local = [compare("1P+1A", seed)["num_local"].sum() for seed in range(12)]
    assert max(split) > 5
    assert any(5 < count < 35 for count in local)


def test_answers_longer_than_the_ring_of_buckets_end_on_time():
    compare("1A", seed=3, max_output=3000, count=6)


def test_a_client_that_holds_queries_back_sends_one_as_another_ends():
    engine = EngineSettings(
        max_batch_size=8, max_num_tokens=64, max_seq_len=64, block_size=4, num_blocks=100
    )
    groups = (WorkerGroup(pool=parse_layout("1A").decode, engine=engine, costs=COSTS),)
    queries = Queries(np.zeros(3), np.full(3, 10, np.int32), np.full(3, 5, np.int32))
    latency_ms = simulate(groups, BOUNDS, queries, max_in_flight=1).latency_ms
    assert latency_ms == pytest.approx(latency_ms[0] * np.array([1, 2, 3]))
