import pytest

from harness.mlperf.logs import read_summary
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving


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
