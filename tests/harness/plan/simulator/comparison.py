"""Random clusters, each run by the simulator and by the real schedulers."""

import pytest
from msgspec import structs

from harness.plan.simulator.run import simulate
from splitserve.config.deployment import (
    Bounds,
    EngineSettings,
    PlannedLoad,
    Scheduling,
    WorkerGroup,
)
from splitserve.config.layout import parse_layout
from splitserve.policy.step_costs import StepCosts
from tests.harness.plan.simulator.real_cluster import RealCluster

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
    host_token_ms=0.13,
)
BOUNDS = Bounds(ttft_ms=150, tpot_ms=20, percentile=90)
LAYOUTS = ["1A", "3A", "1P+1D", "2P+1D", "2P+3D", "1P+1A", "2P+2A"]
LAYOUTS += ["1Adep4", "2Adep2", "1Pdep2+1Ddep3", "2P+2Adep2"]


def cluster(layout, rng, longest, caches=False):
    groups, num_drafts = [], int(rng.choice([0, 0, 1, 3]))
    scheduling = Scheduling(
        **{key: bool(rng.random() < 0.35) for key in Scheduling.__struct_fields__}
    )
    for pool in parse_layout(layout).pools:
        block_size, num_ranks = int(rng.choice([1, 2, 4, 16])), pool.attention_dp
        if caches:  # as in any deployment, a step's drafts fit in one block
            block_size = max(block_size, 1 + num_drafts)
        has_state, caches_here = (
            rng.random() < 0.25,
            caches and not (groups and rng.random() < 0.15),
        )
        state_blocks, most_blocks = has_state * int(rng.integers(1, 4)), -(-longest // block_size)
        engine = EngineSettings(
            max_batch_size=num_ranks * int(rng.choice([1, 3, 8, 64])),
            max_num_tokens=num_ranks * int(rng.choice([1, 5, 16, 100])),
            max_seq_len=longest,
            block_size=block_size,
            num_blocks=num_ranks
            * int((most_blocks + state_blocks) * rng.choice([1, 1.5, 2, 4, 50])),
            state_blocks=state_blocks,
            state_interval=has_state * block_size * int(rng.integers(4)),
            host_blocks=caches_here * num_ranks * int(most_blocks * rng.choice([0, 0, 0.3, 3, 50])),
            num_drafts=num_drafts,
            acceptance=0.7,
            scheduling=scheduling,
            prefix_caching=caches_here,
        )
        costs = structs.replace(COSTS, num_drafts=num_drafts, draft_step_ms=0.19 * num_drafts)
        if num_ranks > 1:
            costs = structs.replace(
                costs, uneven_token_ms=0.041, usual_prompt=15, rank_share=1 / num_ranks
            )
        holds = bool(rng.random() < 0.3)
        planned = PlannedLoad(sessions=int(caches and rng.random() < 0.4), shared_tokens=9)
        groups.append(
            WorkerGroup(
                pool=pool, engine=engine, costs=costs, holds_first_token=holds, admission=planned
            )
        )
    return tuple(groups)


def simulate_both(groups, queries, concurrency=None, may_refuse=False, texts=None):
    """The simulator's outcome, once it is known to be the same."""
    real = RealCluster(groups, BOUNDS, queries, concurrency, may_refuse, texts)
    real.run()
    outcome = simulate(groups, BOUNDS, queries, concurrency=concurrency, may_refuse=may_refuse)

    for simulated, times in (
        (outcome.ttft_ms, real.first_token_ms),
        (outcome.latency_ms, real.end_ms),
    ):
        expected = [times[query] - real.sent_ms[query] for query in range(len(queries))]
        assert simulated == pytest.approx(expected, rel=1e-9)
    schedulers = [worker.scheduler for worker in real.workers]
    assert list(outcome.workers["num_steps"]) == [each.num_steps for each in schedulers]
    assert list(outcome.workers["num_preemptions"]) == [each.num_preemptions for each in schedulers]
    ranks = [rank for each in schedulers for rank in each.blocks.ranks]
    assert list(outcome.ranks["free_blocks"]) == [rank.num_blocks for rank in ranks]
    if texts:
        cached_lens = [real.cached_lens.get(query, 0) for query in range(len(queries))]
        assert list(outcome.cached_lens) == cached_lens
        if outcome.host_lens is not None:
            assert list(outcome.host_lens) == [
                real.host_lens.get(q, 0) for q in range(len(queries))
            ]
        assert list(outcome.ranks["num_cached"]) == [rank.num_cached for rank in ranks]
    return outcome
