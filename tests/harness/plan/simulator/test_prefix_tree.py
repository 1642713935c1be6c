"""The simulator's prefix cache, against the engine's own on real tokens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.plan.simulator.queries import Queries
from harness.workload.prefixes import NO_ROW, prefix_tree
from harness.workload.workload import Workload
from tests.harness.plan.simulator.comparison import LAYOUTS, cluster, simulate_both

SYSTEM = 9  # tokens, which outlast a pass


def sharing_workload(rng, count, max_output):
    """A row may repeat any part of an earlier one, its answer included, and may add nothing."""
    sources, shared_lens = np.full(count, NO_ROW), np.zeros(count, np.int32)
    prompt_lens = rng.integers(SYSTEM, 30, count, dtype=np.int32)
    output_lens = rng.integers(1, max_output, count, dtype=np.int32)
    for row in range(1, count):
        source, kind = rng.integers(max(row - 6, 0), row), rng.random()
        end = prompt_lens[source] + output_lens[source]
        if kind < 0.3 or end > 4 * max_output:
            sources[row], shared_lens[row] = 0, SYSTEM
        elif kind < 0.9:
            ends = [end, max(prompt_lens[source], shared_lens[source] + 1)]
            sources[row] = source
            shared_lens[row] = rng.choice([*ends, rng.integers(shared_lens[source], end) + 1])
            prompt_lens[row] = shared_lens[row] + rng.choice([0, 1, 3, 12])
    return Workload(
        name="shared",
        prompt_lens=prompt_lens,
        output_lens=output_lens,
        max_output_tokens=max_output,
        longest_request=int((prompt_lens + output_lens).max()),
        prefixes=prefix_tree(sources, shared_lens, is_stated=True, lasting_len=SYSTEM),
    )


def texts_of(workload, rows):
    """A token is its segment's id, or else its query's own."""
    chains, texts = workload.prefixes.chains(rows, np.arange(len(rows)) // len(workload)), []
    for query in range(len(rows)):
        part = slice(*chains.offsets[query : query + 2])
        shared = np.repeat(chains.ids[part], np.diff(chains.ends[part], prepend=0))
        texts.append([*shared.tolist(), *[-1 - query] * (workload.longest_request + 1)])
    return texts


def compare(
    layout, seed, concurrency=None, may_refuse=False, count=40, max_output=20, gaps_ms=None
):
    rng = np.random.default_rng(seed)
    workload = sharing_workload(rng, count * 5 // 8, max_output)
    rows = np.arange(count) % len(workload)
    arrivals_ms = np.cumsum(rng.exponential(rng.choice(gaps_ms or [1, 15, 100]), count))
    groups = cluster(layout, rng, workload.longest_request + 4, caches=True)
    queries = Queries.of(workload, rows, arrivals_ms)
    return simulate_both(groups, queries, concurrency, may_refuse, texts_of(workload, rows))


@settings(max_examples=200)
@given(st.sampled_from(LAYOUTS), st.integers(0, 2**32), st.sampled_from([None, None, 1, 7]))
def test_every_hit_and_every_token_comes_as_with_the_real_cache(layout, seed, concurrency):
    compare(layout, seed, concurrency)


def test_the_comparison_reaches_hits_beside_preemptions():
    outcomes = [compare("2A", seed, concurrency=7) for seed in range(40)]
    assert any(
        each.workers["num_preemptions"].sum() > 2 and (each.cached_lens > 0).sum() > 20
        for each in outcomes
    )


@pytest.mark.parametrize("layout", ["2A", "1P+1A"])
def test_the_comparison_reaches_loads_from_host_memory(layout):
    loaded = [compare(layout, seed, concurrency=7).host_lens for seed in range(24)]
    assert any(each is not None and np.count_nonzero(each) > 1 for each in loaded)


@pytest.mark.parametrize("layout", ["2A", "1P+2D", "1P+1A"])
def test_admission_counts_on_the_same_hits_as_the_router(layout):
    refused = [np.isinf(compare(layout, seed, may_refuse=True).ttft_ms).sum() for seed in range(8)]
    assert any(5 < count < 35 for count in refused)


@pytest.mark.parametrize("layout", ["1A", "1P+2D"])
def test_steps_that_are_skipped_evict_as_they_would_have(layout):
    for seed in range(4):
        compare(layout, seed, count=10, max_output=200, gaps_ms=[50, 2000])
