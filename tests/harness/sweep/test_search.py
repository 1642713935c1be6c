import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from harness.mlperf.verdict import Trial
from harness.sweep import ranking
from harness.sweep.bottleneck import StatusSample, limited_by
from harness.sweep.budget import TimeEstimate, parse_budget, time_share
from harness.sweep.confirmation import confirmation_in_words, next_confirming_load
from harness.sweep.search import (
    SearchResult,
    StopReason,
    best_trial,
    next_concurrency,
    next_rate,
    result_so_far,
)
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.runtime.messages import WorkerStatus


def trial(qps, outcome="valid", **fields):
    usual = {"qps": qps, "target_qps": qps, "tokens_per_s": 10 * qps, "pressure": 0.5}
    return Trial(valid=outcome == "valid", outcome=outcome, reason=outcome, **usual | fields)


def search(server, start, precision=0.05, **options):
    trials = []
    while not isinstance(qps := next_rate(trials, start, precision, **options), StopReason):
        trials.append(server(qps))
    return SearchResult(tuple(trials), qps)


def with_capacity(capacity, beyond="too slow"):
    return lambda qps: trial(qps, "valid" if qps <= capacity else beyond)


@given(st.floats(0.1, 1000), st.floats(0.02, 50), st.floats(0.01, 0.5))
def test_the_limit_is_found_to_the_precision_from_any_start(capacity, error, precision):
    found = search(with_capacity(capacity), capacity * error, precision)
    assert found.stop_reason is StopReason.CONVERGED
    assert found.best.qps <= capacity < found.best.qps * (1 + precision) * 1.002
    assert len({each.qps for each in found.trials}) == len(found.trials)


@pytest.mark.parametrize("start", [97, 103])
def test_a_good_plan_is_confirmed_in_two_trials(start):
    assert len(search(with_capacity(100), start).trials) == 2


def test_failing_under_overload_is_a_limit_like_any_other():
    assert 95 < search(with_capacity(100, "failed"), 60).best.qps <= 100


@pytest.mark.parametrize(
    ("server", "count"),
    [
        (lambda qps: trial(qps, "refused"), 1),
        (lambda qps: trial(qps, "too few queries"), 1),
        (lambda qps: trial(qps, "failed"), 3),
        (lambda qps: trial(qps, "too slow", uncontended=True), 2),
    ],
)
def test_a_search_gives_up_when_no_lower_rate_could_help(server, count):
    found = search(server, 10)
    assert (found.stop_reason, len(found.trials), found.best) == (StopReason.NO_RATE, count, None)


def test_a_killed_worker_costs_one_trial_and_is_not_taken_for_the_limit():
    deaths = [trial(60, "failed", process_died=True)]
    found = search(lambda qps: deaths.pop() if deaths else with_capacity(100)(qps), 60)
    assert [each.qps for each in found.trials[:2]] == [60, 60] and found.best.qps > 95
    assert "trial 1 failed" in ranking.notes_on("2A", found)[0]


def test_a_closed_loops_row_is_of_the_concurrency_asked_for_even_beyond_the_bounds():
    spec, trials = Spec(concurrency=8, tpot_ms=5), []
    while not isinstance(count := next_concurrency(trials, 8), StopReason):
        outcome = "too slow" if count == 8 else "valid"
        trials.append(trial(count, outcome, concurrency=count, tpot_median_ms=count))
    found = result_so_far(trials, spec)
    row = ranking.with_trials(ranking.empty_row(spec, "2A", "", None), spec, found)
    assert (row.valid, row.concurrency, row.tpot_median_ms, found.best) == (False, 8, 8, None)
    assert (row.tokens_per_s_per_device, [p.concurrency for p in row.points]) == (40, [2, 4, 8])
    assert "2A is fastest, with 80.0 tokens/s" in ranking.verdict_of([row], spec)

    spec = Spec(concurrency=8)  # with no bounds given, the fastest wins
    assert result_so_far(trials, spec).best.concurrency == 8
    assert ranking.verdict_of([row], spec).startswith(
        "2A is best, with 80.0 tokens/s (measured) at 125"
    )


@pytest.mark.parametrize(
    ("capacity", "rates", "words"),
    [
        (100, [100], "valid again at 100"),
        (85, [100, 90, 80], "valid at 80 queries/s, but not again at 100"),
        (50, [100, 90, 80], "Not confirmed"),
    ],
)
def test_a_confirmation_steps_down_and_says_what_held(capacity, rates, words):
    best, trials = trial(100), []
    while qps := next_confirming_load(best, trials, Spec()):
        trials.append(with_capacity(capacity, "overloaded")(qps))
    assert [each.qps for each in trials] == rates and words in confirmation_in_words(best, trials)


def test_a_run_that_has_become_one_burst_ends_the_search():
    found = search(lambda qps: trial(qps, tokens_per_s=min(qps, 40)), 10)
    assert found.stop_reason is StopReason.TOO_SHORT and found.best.qps < 400


def test_offline_expects_more_until_the_run_is_long_enough():
    def server(expected):
        outcome = "valid" if 1.1 * expected >= 50 else "too short"
        return trial(50, outcome, target_qps=expected)

    assert [each.target_qps for each in search(server, 20, offline=True).trials] == [20, 55]


def test_with_little_time_a_valid_result_comes_before_a_precise_one():
    trials = []
    for left in (2.5, 1.5):
        trials.append(with_capacity(50)(next_rate(trials, 100, 0.05, trials_left=left)))
    assert best_trial(trials)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (None, math.inf),
        (90.0, 90),
        ("90", 90),
        ("20 Min", 1200),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
    ],
)
def test_a_budget_may_be_written_in_the_usual_ways(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "soon", "5ms", "1:30", "nan", "1.2.3"])
def test_any_other_budget_is_refused(text):
    with pytest.raises(BadInput, match="budget"):
        parse_budget(text)


def test_a_budget_goes_to_as_many_layouts_as_it_can_serve():
    estimates = [TimeEstimate(startup_s=10, trial_s=30)] * 10
    assert time_share(250, estimates, fewest_trials=3) == (125, 195)
    assert time_share(50, estimates, fewest_trials=3) == (50, 50)


def explain(layout, tightest, **counters):
    engine = EngineSettings(
        max_batch_size=8, max_num_tokens=64, max_seq_len=64, block_size=16, num_blocks=100
    )
    groups = [WorkerGroup(pool=pool, engine=engine) for pool in parse_layout(layout).pools]
    idle = [
        WorkerStatus(role=group.pool.role, pid=1, step_s=0.0, blocks_total=100, blocks_free=100)
        for group in groups
    ]
    later = [structs.replace(each, **counters.get(each.role, {})) for each in idle]
    samples = [StatusSample(0, tuple(idle)), StatusSample(10, tuple(later))]
    return limited_by(trial(1, "too slow", tightest=tightest), groups, samples)


def test_the_limit_is_named_from_the_counters():
    assert (
        explain("1P+1D", "TTFT", prefill={"step_s": 9.8}, decode={"step_s": 6.0})
        == "TTFT: prefill 98% busy while decode idles 40%"
    )
    assert "KV cache is full (7 preemptions)" in explain(
        "1A", "TPOT", aggregated={"preemptions": 7}
    )
    assert "batches are full at 8" in explain(
        "1P+1D", "TTFT", decode={"in_flight": 12, "queued": 4}
    )
    assert "5 requests and prefill in the same" in explain(
        "1A", "TPOT", aggregated={"in_flight": 5}
    )
    assert "keep no counters" in explain("1A", "TPOT", aggregated={"step_s": None})


@pytest.mark.parametrize(("capacity", "is_close"), [(80, False), (98, True)])
def test_a_layout_is_too_close_to_call_if_an_untried_rate_could_win(capacity, is_close):
    spec = Spec(price=3.6)
    rows = [
        ranking.with_trials(
            ranking.empty_row(spec, layout, "", None), spec, search(with_capacity(qps), qps)
        )
        for layout, qps in (("2A", capacity), ("1P+1D", 100))
    ]
    best, other = ranking.ranked(rows, spec)
    assert (best.layout, best.cost_per_million_tokens) == ("1P+1D", pytest.approx(2))
    assert (
        other.too_close_to_call == is_close == ("close" in ranking.verdict_of((best, other), spec))
    )
