"""`bench` against servers and proxies whose streams would flatter them, and against honest ones."""

import pytest

from harness.mlperf.logs import SUMMARY_FILE
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving

# Text without token ids, and then `usage`. The first token comes at 50 ms, and one every 20 ms.
SERVER = {"dialect": "text-only", "prefill_s": 0.05, "token_s": 0.02}
CHAT = {"routes": ("/chat/completions",)}
WHOLE_RUN = ("--percentile", 90, "--min-queries", 48, "--qps", 20)
SHORT_RUN = ("--percentile", 50, "--min-queries", 8, "--qps", 100)
EVERYTHING = 10**9


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(habits, *words, load=SHORT_RUN):
        usual = ("--model", tiny_model, "--workload", "200:21", "--out", tmp_path, "--json")
        with serving(**SERVER | habits) as mock:
            outcome = splitserve("bench", "--url", mock.url, *usual, *load, *words)
        assert outcome.code == (0 if outcome.document["valid"] else 1)
        return outcome.document

    return run


def has_true_latencies(result):
    return 50 <= result["ttft_median_ms"] < 150 and 18 < result["tpot_median_ms"] < 30


def has_note(result, words):
    return any(words in note for note in result["notes"])


def loadgen_says_valid(folder):
    return any("is : VALID" in each.read_text() for each in folder.rglob(SUMMARY_FILE))


def four_letters_a_token(prompt):
    return 30 + len(prompt) // 4


@pytest.mark.parametrize("dialect", ["plain", "text-only"])
def test_a_server_that_cuts_prompts_is_not_valid(bench, smol_model, tmp_path, dialect):
    habits = {"kept_prompt_tokens": 512, "prompt_token_s": 0.0005, "prefill_s": 0}
    words = ("--model", smol_model, "--workload", "6000:21")
    result = bench(habits | {"dialect": dialect}, *words, load=WHOLE_RUN)
    assert result["outcome"] == "failed" and not loadgen_says_valid(tmp_path)
    assert "6,000 tokens were sent, and it counted 512" in result["reason"]


@pytest.mark.parametrize(
    "habits",
    [
        {"count_prompt": lambda prompt: 2 * len(prompt), "kept_prompt_tokens": 300},
        {"count_prompt": lambda prompt: min(len(prompt), 64) if len(prompt) > 150 else len(prompt)},
        {"count_prompt": lambda _: 64},
    ],
    ids=["still more than ours", "to half its context", "always the same count"],
)
def test_a_cut_is_found_whatever_the_servers_tokenizer(bench, habits):
    assert "the server cuts prompts" in bench(CHAT | habits)["reason"]


def test_another_tokenizer_and_a_chat_template_raise_no_alarm(bench):
    result = bench(CHAT | {"count_prompt": four_letters_a_token})
    assert result["valid"] and has_true_latencies(result) and not has_note(result, "answers")


def test_cached_tokens_beside_the_count_are_no_cut(bench):
    def beside(usage):
        cached = 80 if usage["prompt_tokens"] == 200 else 0
        rest = {"prompt_tokens": usage["prompt_tokens"] - cached}
        return usage | rest | {"prompt_tokens_details": None, "cache_read_input_tokens": cached}

    result = bench({"dialect": "plain", "usage": beside})
    assert result["valid"] and result["cache_hit_rate"] == 80 / 200


def test_a_server_without_usage_is_measured_and_what_cannot_be_checked_is_said(bench):
    result = bench({"dialect": "bare"})
    assert result["valid"] and has_true_latencies(result) and has_note(result, "go unnoticed")


@pytest.mark.parametrize(
    "habits",
    [
        {"most_answer_tokens": 5},
        {"most_answer_tokens": 5, "dialect": "bare"},
        {"answer": [50] * 5, "dialect": "vllm"},
    ],
    ids=["at a limit of its own", "without usage", "in spite of ignore_eos"],
)
def test_a_server_that_cuts_answers_is_not_valid(bench, tmp_path, habits):
    result = bench(habits)
    assert "40 of the 168 tokens asked for came" in result["reason"]
    assert result["outcome"] == "failed" and not loadgen_says_valid(tmp_path)


def test_a_model_may_end_its_answers_to_real_prompts_where_it_likes(bench):
    habits = {"answer": [50] * 2, "prefill_s": 0.01}
    assert bench(habits, "--workload", "sample", "--max-output-tokens", 40)["valid"]


def test_an_answer_in_tool_calls_is_timed_like_any_other(bench):
    def delta(text):
        return {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}

    result = bench(CHAT | {"delta": delta}, "--tpot-ms", 10, load=WHOLE_RUN)
    assert result["outcome"] == "too slow" and has_true_latencies(result)


def test_a_keep_alive_that_looks_like_text_is_not_the_first_token(bench):
    habits = {"keep_alives": ({"status": "queued"}, {"content": " "})}
    result = bench(CHAT | habits | {"delta": lambda text: {"musings": text}}, "--ttft-ms", 45)
    assert result["outcome"] == "too slow" and has_true_latencies(result)
    assert has_note(result, "8 of 8 answers began with keep-alives")


def test_answers_in_one_piece_are_not_valid(bench, tmp_path):
    result = bench({"buffer_bytes": EVERYTHING}, "--tpot-ms", 10, load=WHOLE_RUN)
    assert "answers came in one piece, so TPOT was not measured" in result["reason"]
    assert result["outcome"] == "failed" and not loadgen_says_valid(tmp_path)


def test_answers_in_one_piece_pass_only_a_bound_that_they_must_have_met(bench):
    result = bench(CHAT | {"buffer_bytes": EVERYTHING, "unbuffered_events": 1}, "--tpot-ms", 100)
    assert result["valid"] and has_note(result, "TPOT was not measured")
    assert result["ttft_median_ms"] >= 450 and result["tpot_median_ms"] >= 450 / 20


def test_a_closed_loop_through_a_buffer_keeps_its_figures_and_is_not_valid(bench):
    load = ("--concurrency", 8, "--min-queries", 8)
    result = bench({"buffer_bytes": EVERYTHING}, "--tpot-ms", 10, load=load)
    assert result["outcome"] == "too slow" and has_note(result, "TPOT was not measured")


@pytest.mark.parametrize(
    "habits",
    [
        {"buffer_bytes": 1024},
        {"buffer_bytes": EVERYTHING, "unbuffered_events": 1},
        {"tokens_a_chunk": 8},
    ],
    ids=["by bytes", "all but the first event", "a stream interval"],
)
def test_tokens_that_come_in_batches_have_their_true_tpot(bench, habits):
    result = bench(habits, "--tpot-ms", 15)
    assert result["outcome"] == "too slow" and 18 < result["tpot_median_ms"] < 30
