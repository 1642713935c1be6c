"""Sessions as a live load: who waits for whom, what is judged, and the search for the most."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.mlperf.verdict import Trial
from harness.sweep import ranking
from harness.sweep.search import SearchResult, StopReason, next_sessions
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import num_equal, serving

PAUSE_S, PREFILL_S, HEAD = 0.1, 0.02, 64


@pytest.fixture
def log(tmp_path):
    """Two sessions, whose prompts grow from 128 to 320 tokens."""
    rows = (
        {"session_id": session, "think_s": PAUSE_S, "shared_head_tokens": HEAD}
        | {"input_length": 64 * blocks, "output_length": 3}
        | {"hash_ids": [10 * session + block for block in range(blocks)]}
        for session in range(2)
        for blocks in range(2, 6)
    )
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(mock, workload, *words):
        usual = ("--model", tiny_model, "--workload", workload, "--percentile", 50, "--json")
        usual += ("--tpot-ms", 5_000, "--ttft-ms", 20_000, "--out", tmp_path / "run")
        return splitserve("bench", "--url", mock.url, *usual, *words)

    return run


def test_a_turn_waits_for_its_answer_and_pause_and_only_warm_turns_count(bench, log):
    # The first request is refused, as a cold server may do.
    with serving(reports_hits=True, prefill_s=PREFILL_S, faults={0: "429"}) as mock:
        result = bench(mock, log, "--sessions", 3, "--min-queries", 12).document
    assert (result["valid"], result["sessions"], result["official"]) == (True, 3, False)
    assert "closed loop" in result["departures"]
    assert result["num_queries"] == 12 < len(mock.requests) - 4
    assert result["qps"] < 1.3 * 3 / (PAUSE_S + PREFILL_S)
    assert result["peak_streams"] <= 3

    sent = list(zip((body["prompt"] for body in mock.requests), mock.arrivals_s, strict=True))
    for place, (prompt, at_s) in list(enumerate(sent))[-12:]:
        shared, earlier_s = max((num_equal(prompt, each), s) for each, s in sent[:place])
        # A new session has only the head in common with others, even with copies of itself.
        assert len(prompt) - 64 <= shared < len(prompt) - 60
        assert len(prompt) == 128 or at_s - earlier_s >= PAUSE_S + PREFILL_S - 0.005
    lens = [len(prompt) for prompt, _ in sent[-12:]]
    assert result["cache_hit_rate"] == pytest.approx(
        sum((n - 64) // 10 * 10 for n in lens) / sum(lens), abs=0.02
    )


def test_eviction_is_named_when_turns_find_only_the_shared_head(bench, log):
    def head_only(usage):
        return usage | {"prompt_tokens_details": {"cached_tokens": HEAD}}

    with serving(prefill_s=PREFILL_S, usage=head_only) as mock:
        outcome = bench(mock, log, "--sessions", 1, "--min-queries", 4, "--ttft-ms", 10)
    assert outcome.code == 1
    assert "eviction: 75.0% of the turns" in outcome.document["reason"]


def test_a_sub_agent_runs_beside_its_parent_and_copies_of_real_prompts_differ(bench, tmp_path):
    head = [7] * 20
    turns = [(None, [8] * 20), ("helper", [9] * 20), (None, [8] * 20 + [10] * 20)]
    rows = (
        {"session_id": session, "agent_id": agent, "think_s": 0.05, "shared_head_tokens": 20}
        | {"input_ids": head + ids, "max_tokens": 3}
        for session in "ab"
        for agent, ids in turns
    )
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serving(reports_hits=True, heeds_salt=True, prefill_s=PREFILL_S) as mock:
        result = bench(mock, path, "--sessions", 1, "--min-queries", 6).document
    assert result["peak_streams"] == 2
    prompts = [body["prompt"] for body in mock.requests[-6:]]
    assert all(prompt[:20] == head and prompt[24:30] == prompt[30:36] for prompt in prompts)
    assert len({tuple(prompt[20:24]) for prompt in prompts if len(prompt) == 60}) == 2
    assert result["cache_hit_rate"] == pytest.approx((20 + 20 + 40) / (40 + 40 + 60), abs=0.04)


def test_sessions_need_a_workload_that_has_them(bench):
    with serving() as mock:
        outcome = bench(mock, "40:3", "--sessions", 2)
    assert outcome.code == 2
    assert "--sessions needs turns that wait for answers" in outcome.err


def test_a_sweep_counts_the_hits_of_each_tier_as_planned(tmp_path):
    """Six contexts of 64 blocks take turns in a GPU that holds three."""
    rows = (
        {"session_id": 0, "think_s": 0.2, "input_length": 1024, "output_length": 2}
        | {"hash_ids": [1, 2]}
        for _ in range(500)
    )
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ["--model", "llama3.1-8b", "--device", "h100", "--devices", 1, "--backend", "emulated"]
    words += ["--block-size", 16, "--kv-blocks", 200, "--host-cache-gb", 4, "--layout", "1A"]
    words += ["--workload", path, "--sessions", 6, "--min-queries", 18, "--percentile", 50]
    results = splitserve("sweep", *words, "--out", tmp_path / "out", "--json").document
    [row] = results["layouts"]
    assert not results["official"]
    assert row["groups"][0]["admission"]["sessions"] == 6
    for point in (row, row["predicted"], row["confirmed"]):
        assert (point["valid"], point["sessions"]) == (True, 6)
        assert point["cache_hit_rate"] == pytest.approx(0.98, abs=0.04)
        assert point["host_hit_rate"] > 0.6


def trial(sessions, is_valid):
    """Past the limit, fewer turns are answered."""
    qps = sessions / 10 if is_valid else 1 / sessions
    figures = {"sessions": sessions, "qps": qps, "target_qps": qps, "tokens_per_s": 10 * qps}
    outcome = "valid" if is_valid else "too slow"
    return Trial(valid=is_valid, outcome=outcome, reason=outcome, pressure=0.5, **figures)


def search(most, planned, spec):
    trials = []
    while not isinstance(count := next_sessions(trials, spec, planned), StopReason):
        trials.append(trial(count, count <= most))
    return SearchResult(tuple(trials), count)


@given(st.integers(1, 5000), st.none() | st.floats(0.1, 10))
def test_the_most_sessions_are_found_with_any_plan_or_none(most, error):
    found = search(most, error and max(1, round(most * error)), Spec(precision=0.05))
    assert found.stop_reason is StopReason.CONVERGED
    assert found.best.sessions <= most <= found.best.sessions * 1.052
    assert len({each.sessions for each in found.trials}) == len(found.trials)


def test_a_search_for_sessions_ends_at_either_limit_and_a_given_number_runs_once():
    assert search(0, None, Spec()).stop_reason is StopReason.NO_RATE
    assert search(10**6, None, Spec()).stop_reason is StopReason.SESSION_LIMIT
    assert [each.sessions for each in search(5, 20, Spec(sessions=9)).trials] == [9]


def test_the_layout_with_the_most_sessions_wins():
    spec = Spec(backend="emulated")
    rows = [
        ranking.with_trials(ranking.empty_row(spec, name, "", None), spec, search(most, most, spec))
        for name, most in (("1P+1D", 40), ("2A", 60))
    ]
    rows = ranking.ranked(rows, spec)
    assert [(row.sessions, row.too_close_to_call) for row in rows] == [(60, False), (40, False)]
    assert "2A is best, with 60 sessions" in ranking.verdict_of(rows, spec)
    assert "against the 40 of 1P+1D" in ranking.verdict_of(rows, spec)
