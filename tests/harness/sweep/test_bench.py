import csv

import pytest

from harness.mlperf.external import connect_external
from harness.mlperf.logs import read_summary
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import first_block, serving


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(mock, *words):
        usual = ("--model", tiny_model, "--workload", "12:4", "--percentile", 50, "--json")
        usual += ("--tpot-ms", 5_000, "--ttft-ms", 20_000, "--min-queries", 8)
        return splitserve("bench", "--url", mock.url, "--out", tmp_path, *usual, *words)

    return run


def test_a_short_run_is_valid_but_unofficial_and_a_second_loses_nothing(bench, tmp_path):
    with serving() as mock:
        first, second = (bench(mock, "--qps", qps).document for qps in (100, 200))
    assert (first["valid"], first["official"], first["basis"]) == (True, False, "measured")
    assert "run length" in first["departures"] and "Unofficial" in first["notes"][-1]
    assert read_summary(tmp_path).tokens_per_s == second["tokens_per_s"]
    assert (
        splitserve("bench", "--log", tmp_path / "trial-01", "--json").document["target_qps"] == 100
    )


def test_a_failed_request_ends_the_run_as_failed(bench):
    with serving(faults={5: "cut"}) as mock:
        outcome = bench(mock, "--qps", 100)
    assert (outcome.code, outcome.document["outcome"]) == (1, "failed")


def test_a_search_finds_its_own_start_and_brackets_the_limit(bench):
    """The server prefills 25 prompts a second at most, so no run of a second passes at 80."""
    with serving(prefill_s=0.04, serial=True) as mock:
        words = ("--ttft-ms", 400, "--min-duration-s", 1, "--precision", 0.6)
        result = bench(mock, *words).document
    missed = min(each["qps"] for each in result["trials"] if not each["valid"])
    assert result["valid"] and result["qps"] < min(missed, 80) and missed < 1.61 * result["qps"]


def test_a_run_that_outlasts_the_budget_is_stopped(bench):
    with serving() as mock:
        outcome = bench(mock, "--qps", 1, "--min-duration-s", 600, "--budget", "0.5s")
    assert outcome.code == 2 and "budget" in outcome.err


def test_with_no_model_named_the_endpoints_own_is_used(tiny_model, tmp_path):
    words = ("--qps", 200, "--percentile", 50, "--min-queries", 8, "--workload", "50:3", "--json")
    with serving(model=str(tiny_model)) as mock:
        result = splitserve("bench", "--url", mock.url, "--out", tmp_path, *words).document
    assert result["spec"]["model"] == str(tiny_model)
    assert max(max(body["prompt"]) for body in mock.requests) < 320


@pytest.mark.parametrize("dialect", ["dynamo", "text-only"])
def test_a_warm_prefix_cache_never_makes_a_slow_server_valid(bench, dialect):
    with serving(dialect=dialect, prefill_s=0.15, cached_prefill_s=0) as mock:
        results = [bench(mock, "--qps", 200, "--ttft-ms", 140).document for _ in range(2)]
    assert [each["outcome"] for each in results] == ["too slow"] * 2
    assert len(set(map(first_block, mock.requests))) == 16
    assert dialect == "text-only" or {len(body["prompt"]) for body in mock.requests} == {12}


@pytest.mark.parametrize("cached_prefill_s", [0, None])
def test_prompts_that_must_repeat_get_a_note_and_a_cache_is_found(bench, cached_prefill_s):
    with serving(
        prefill_s=0.2 if cached_prefill_s == 0 else 0, cached_prefill_s=cached_prefill_s
    ) as mock:
        result = bench(
            mock, "--qps", 200, "--workload", "sample", "--max-output-tokens", 3
        ).document
    assert any("prefix cache" in note for note in result["notes"])
    assert ("prefix caching" in result["departures"]) == (cached_prefill_s == 0)


@pytest.mark.parametrize(("base", "tail"), [("/v3", "/v3"), ("/team/v1", "/team"), ("", "")])
def test_the_routes_are_found_under_any_base_path(base, tail):
    with serving(base=base) as mock:
        endpoint, _ = connect_external(mock.url + tail, Spec(model="any"), None, print)
    assert endpoint.target.path == f"{base}/completions"


def test_a_first_token_without_text_is_the_first_token(bench):
    habits = {"starts_with_special": True, "tokens_a_chunk": 20, "token_s": 0.02}
    with serving(dialect="plain", **habits) as mock:
        result = bench(mock, "--qps", 200, "--workload", "12:21").document
    assert result["ttft_median_ms"] < 300 and result["tpot_median_ms"] > 10


def test_an_answer_ends_with_its_last_token_and_not_with_its_usage(bench):
    with serving(dialect="plain", token_s=0.02, usage_delay_s=1) as mock:
        result = bench(mock, "--qps", 200, "--tpot-ms", 200).document
    assert result["valid"] and 10 < result["tpot_median_ms"] < 200  # with the usage, 353 ms
    assert any("after their last token" in note for note in result["notes"])


def test_a_model_under_an_alias_is_asked_for_by_it_and_has_its_roots_tokenizer(tiny_model):
    with serving(model="prod", root=str(tiny_model)) as mock:
        endpoint, spec = connect_external(mock.url, Spec(), None, pytest.fail)
        named, _ = connect_external(mock.url, Spec(model="m", served_model_name="a"), None, print)
    assert (endpoint.model, endpoint.takes_ids, spec.model) == ("prod", True, str(tiny_model))
    assert named.model == "a"


def test_a_chat_only_server_is_measured_and_its_opening_chunk_is_no_token(bench):
    habits = {"routes": ("/chat/completions",), "limit_field": "max_completion_tokens"}
    with serving(dialect="plain", prefill_s=0.05, **habits) as mock:
        result = bench(mock, "--qps", 200).document
        refused = bench(mock, "--qps", 200, "--route", "completions")
    assert result["valid"] and result["ttft_median_ms"] >= 50
    assert refused.code == 2 and "404" in refused.err


@pytest.mark.parametrize(
    ("tail", "route", "is_chat"),
    [("", None, False), ("/v1/chat/completions", None, True), ("", "chat", True)],
)
def test_where_both_routes_exist_the_url_or_the_flag_chooses(tail, route, is_chat):
    with serving(routes=("/completions", "/chat/completions")) as mock:
        endpoint, _ = connect_external(mock.url + tail, Spec(model="any"), route, print)
    assert endpoint.is_chat == is_chat


def test_a_list_of_loads_gives_a_table_a_csv_file_and_curves(tiny_model, tmp_path):
    words = ("--model", tiny_model, "--workload", "8-12:3-5", "--min-queries", 6, "--out", tmp_path)
    with serving(prefill_s=0.03, token_s=0.005, most_open=2) as mock:
        outcome = splitserve("bench", "--url", mock.url, *words, "--concurrency", "3,1")
    rows = list(csv.DictReader((tmp_path / "bench.csv").read_text().splitlines()))
    assert [(row["concurrency"], row["outcome"]) for row in rows] == [
        ("1", "valid"),
        ("3", "overloaded"),
    ]
    for row in rows:
        assert 30 <= float(row["ttft_median_ms"]) < float(row["latency_p99_ms"])
        assert float(row["goodput_qps"]) > 0 and float(row["tpot_p90_ms"]) > 0
    assert len({len(body["prompt"]) for body in mock.requests}) > 1
    assert outcome.code == 0 and "goodput" in outcome.out and "overloaded" in outcome.out
    page = (tmp_path / "bench.html").read_text()
    assert page.count("<figure") == 5 and "requests in flight" in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--concurrency", 4, "--scenario", "offline"), "Offline sends every query at once"),
        (("--concurrency", "1,99999"), "over the limit"),
    ],
)
def test_a_closed_loop_that_cannot_be_run_is_refused_before_any_request(bench, words, message):
    with serving() as mock:
        outcome = bench(mock, *words)
    assert outcome.code == 2 and message in outcome.err and not mock.seen
