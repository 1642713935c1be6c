"""Live runs send the sharing that a workload has, and never find an earlier run's blocks."""

import json

import pytest

from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import answer_to, num_equal, serving

# 24 requests a pass: prompts of 30, 50 and 70 tokens, of which a cache has 20, 40 and 60.
CHAT = "chat:system=20,user=10,answer=10,turns=3,users=1"


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(mock, workload, *words):
        usual = ("--model", tiny_model, "--workload", workload, "--percentile", 50, "--json")
        usual += ("--tpot-ms", 5_000, "--ttft-ms", 20_000, "--out", tmp_path / "run")
        return splitserve("bench", "--url", mock.url, *usual, *words).document

    return run


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_later_turn_repeats_the_servers_answer_and_every_run_and_pass_is_new(bench):
    with serving(reports_hits=True) as mock:
        result = bench(mock, CHAT, "--concurrency", "1,1", "--min-queries", 48)
    # Only the first request of a run has to compute the system prompt.
    rate = (16 * (20 + 40 + 60) - 20) / (16 * (30 + 50 + 70))
    assert [each["cache_hit_rate"] for each in result["trials"]] == [rate, rate]
    assert "prefix caching" in result["departures"]
    assert not any("forbids" in note for note in result["notes"])


@pytest.mark.parametrize("load", [("--qps", 300), ("--scenario", "offline", "--qps", 1)])
def test_loadgen_does_not_shuffle_the_turns(bench, load):
    with serving() as mock:
        bench(mock, CHAT, *load, "--min-queries", 24, "--max-streams", 1)
    prompts = [body["prompt"] for body in mock.requests]
    assert len(prompts) == 24
    # Requests that are due together may overtake each other on their way.
    for place, prompt in enumerate(prompts):
        earlier = [num_equal(prompt, other) for other in prompts[: place + 3] if other != prompt]
        assert len(prompt) == 30 or max(earlier) >= len(prompt) - 20
    assert sum(len(prompt) == 70 for prompt in prompts[:4]) <= 1


def test_a_trace_is_sent_with_the_sharing_of_its_hash_ids(bench, tmp_path):
    ids = [[0, 1, 2], [0, 3], [0, 1, 4], [5, 1]] * 2
    rows = (
        {"timestamp": n, "input_length": 64 * len(each), "output_length": 3, "hash_ids": each}
        for n, each in enumerate(ids)
    )
    with serving(reports_hits=True) as mock:
        trace = write(tmp_path / "trace.jsonl", rows)
        result = bench(mock, trace, "--qps", 20, "--min-queries", 16)
    assert result["cache_hit_rate"] == (60 + 120 + 2 * (190 + 120)) / 1280  # in blocks of 10


@pytest.mark.parametrize(("flags", "rate"), [((), 0), (("--shared-prefix", 30), 0.75 * 7 / 8)])
def test_made_up_prompts_share_only_what_they_are_told_to(bench, flags, rate):
    with serving(reports_hits=True) as mock:
        result = bench(mock, "40:3", *flags, "--concurrency", "1,1", "--min-queries", 8)
    assert [each["cache_hit_rate"] for each in result["trials"]] == [rate, rate]


@pytest.mark.parametrize(
    ("heeds_salt", "note"), [(True, "its own `cache_salt`"), (False, "random")]
)
def test_real_prompts_find_no_earlier_run_or_pass(bench, tmp_path, heeds_salt, note):
    prompts = [[7] * 20 + [row] * 20 for row in range(10, 14)]
    rows = ({"input_ids": each, "max_tokens": 9} for each in prompts)
    with serving(reports_hits=True, heeds_salt=heeds_salt) as mock:
        path = write(tmp_path / "prompts.jsonl", rows)
        result = bench(mock, path, "--concurrency", "1,1", "--min-queries", 8)
    length = 40 if heeds_salt else 44
    assert [each["cache_hit_rate"] for each in result["trials"]] == [3 * 20 / (4 * length)] * 2
    assert all(len(body["prompt"]) == length for body in mock.requests)
    assert all(body["prompt"][-40:] in prompts for body in mock.requests)
    assert any("prefix cache" in each and note in each for each in result["notes"])


def test_a_warm_cache_that_usage_hides_never_makes_real_prompts_valid(bench):
    with serving(prefill_s=0.1, cached_prefill_s=0) as mock:
        words = ("--max-output-tokens", 3, "--min-queries", 8, "--ttft-ms", 90)
        result = bench(mock, "sample", "--qps", "200,200", *words)
    assert [each["outcome"] for each in result["trials"]] == ["too slow"] * 2


def test_a_real_conversation_goes_on_from_the_servers_own_answer(bench, tmp_path):
    messages = [
        {"role": role, "content": text}
        for role, text in [("user", "Hi"), ("assistant", "x" * 12), ("user", "So?")]
    ]
    path = write(tmp_path / "chat.jsonl", [{"messages": [*messages, messages[1]]}])
    with serving() as mock:
        bench(mock, path, "--concurrency", 1, "--min-queries", 2, "--max-output-tokens", 12)
    first, second = (body["prompt"] for body in mock.requests)
    assert second[: len(first) + 12] == first + answer_to(first, 12)


def test_a_server_that_takes_only_text_gets_shared_text_and_a_note(bench):
    with serving(dialect="text-only") as mock:
        result = bench(mock, CHAT, "--concurrency", 1, "--min-queries", 6)
    first, *others = (body["prompt"] for body in mock.requests)
    assert min(num_equal(first, other) for other in others) >= 15
    assert any("cannot repeat the server's own answer" in note for note in result["notes"])
