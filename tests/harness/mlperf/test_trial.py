import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from harness.mlperf import rules
from harness.mlperf.endpoint import negotiate
from harness.mlperf.listing import list_models
from harness.mlperf.logs import SUMMARY_FILE, read_summary
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from tests.harness.mlperf.mock_server import serving


@pytest.fixture
def trial(tiny_model, tmp_path):
    """Runs 8 queries, which is enough at p50, under bounds that a loaded machine still meets."""

    def run(mock, qps=200, options=None, change=lambda workload: workload, **keys):
        usual = {"percentile": 50, "min_queries": 8, "ttft_ms": 20_000, "tpot_ms": 5_000}
        spec = Spec(model=str(tiny_model), workload="12:4", **usual | keys)
        return run_trial(mock.url, spec, change(load_workload(spec)), qps, tmp_path, options)

    return run


def test_a_healthy_run_has_loadgens_own_figures_and_the_length_we_foretold(
    trial, tiny_model, tmp_path
):
    with serving(prefill_s=0.03, token_s=0.01) as mock:
        result = trial(mock, qps=60, min_duration_s=0.5, seed=3)
    summary = read_summary(tmp_path)
    assert result.valid and summary.valid and not summary.num_errors and not result.official
    assert (result.tokens_per_s, result.ttft_p99_ms) == (summary.tokens_per_s, summary.ttft.p99_ms)
    assert result.ttft_mean_ms >= 30 and result.tpot_mean_ms > 0
    arrivals_s = rules.poisson_arrivals_s(3, 60, result.num_queries)
    assert arrivals_s[-2] < 0.5 <= arrivals_s[-1]
    assert summary.scheduled_qps == pytest.approx((len(arrivals_s) - 1) / arrivals_s[-1], abs=0.006)
    assert len({tuple(body["prompt"]) for body in mock.requests}) == result.num_queries


@pytest.mark.parametrize(
    ("dialect", "takes_ids", "gives_ids", "fields"),
    [
        ("dynamo", True, True, {"nvext"}),
        ("vllm", True, True, {"return_token_ids"}),
        ("trtllm", True, True, {"detokenize"}),
        ("llamacpp", True, False, {"cache_prompt"}),
        ("text-only", False, False, set()),
    ],
)
def test_each_kind_of_server_is_asked_in_its_own_way(dialect, takes_ids, gives_ids, fields):
    with serving(dialect=dialect) as mock:
        endpoint = connect(mock.url, Spec())
    assert (endpoint.takes_ids, endpoint.gives_ids) == (takes_ids, gives_ids)
    assert set(endpoint.extra_fields) == fields and endpoint.model == "mock"


@pytest.mark.parametrize("dialect", ["trtllm", "text-only"])
def test_tokens_are_counted_and_not_chunks(trial, dialect):
    with serving(dialect=dialect, tokens_a_chunk=3) as mock:
        result = trial(mock, scenario="offline")
    assert result.valid and result.tokens_per_s / result.qps == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "outcome", "words"),
    [
        ("500", "failed", "HTTP 500"),
        ("429", "overloaded", "HTTP 429"),
        ("400", "refused", "HTTP 400"),
        ("cut", "failed", "ended unfinished, after 1 tokens"),
        ("error event", "failed", "the worker died"),
    ],
)
def test_one_failed_request_fails_the_run(trial, tmp_path, fault, outcome, words):
    with serving(faults={5: fault}) as mock:
        result = trial(mock)
    assert (result.valid, result.outcome) == (False, outcome) and words in result.reason
    assert "VALID" not in (tmp_path / SUMMARY_FILE).read_text()


@pytest.mark.parametrize("scenario", ["server", "offline"])
def test_a_stalled_request_fails_the_run_though_its_connection_is_kept_alive(trial, scenario):
    with serving(faults={2: "stall"}) as mock:
        result = trial(mock, options=TrialOptions(stall_s=0.4), scenario=scenario)
    assert result.outcome == "failed" and "stalled" in result.reason


def test_refused_queries_are_counted_and_the_run_goes_on_to_its_end(trial, tmp_path):
    with serving(faults={1: "429", 2: "503", 12: "429"}, prefill_s=0.01) as mock:
        result = trial(mock, qps=40, min_queries=16)
    assert (result.outcome, result.num_refused, len(mock.requests)) == ("overloaded", 3, 16)
    arrivals_s = rules.poisson_arrivals_s(0, 40, 16)
    assert result.goodput_qps == pytest.approx(result.tokens_per_s / 4)
    assert result.goodput_qps < 13 / arrivals_s[-1] * 1.2 and result.steady_goodput_qps > 0
    assert "VALID" not in (tmp_path / SUMMARY_FILE).read_text()


def test_a_late_answer_is_no_goodput(trial):
    with serving(prefill_s=0.05) as mock:
        result = trial(mock, ttft_ms=40)
    assert result.tokens_per_s > 0 and result.goodput_qps == result.steady_goodput_qps == 0


def test_a_search_stops_a_run_at_its_first_refusal(trial):
    with serving(faults={1: "429"}) as mock:
        result = trial(mock, qps=20, min_queries=100, options=TrialOptions(stops_early=True))
    assert result.outcome == "overloaded" and len(mock.requests) < 100


def test_a_closed_loop_keeps_so_many_in_flight_and_has_figures_beyond_its_bounds(trial):
    with serving(prefill_s=0.03, token_s=0.01) as mock:
        result = trial(mock, concurrency=3, min_queries=None, tpot_ms=5)
    assert (mock.peak_open, len(mock.requests), result.concurrency) == (3, 30, 3)
    assert result.outcome == "too slow" and result.reason.startswith("TPOT p50")
    assert result.ttft_median_ms >= 30 and result.tpot_median_ms > 5
    # Little's law, less the drain at the end.
    assert 2 < result.qps * result.latency_mean_ms / 1000 <= 3
    assert result.tokens_per_s == pytest.approx(4 * result.qps) and not result.official


def test_a_refused_client_of_a_closed_loop_waits_and_asks_again(trial):
    with serving(faults={2: "429"}) as mock:
        result = trial(mock, concurrency=2, min_duration_s=0.1)
    assert (result.outcome, result.num_refused) == ("overloaded", 1)
    assert len(mock.requests) == result.num_queries + 1 > 9 and result.ttft_mean_ms > 0


@pytest.mark.parametrize(("dialect", "sends_it"), [("vllm", True), ("trtllm", False)])
def test_min_tokens_is_sent_where_the_model_may_stop_and_the_server_takes_it(dialect, sends_it):
    with serving(dialect=dialect) as mock:
        endpoint = connect(mock.url, Spec())
    assert (b'"min_tokens":1' in endpoint.body([1], 5, ignore_eos=False)) == sends_it
    assert b"min_tokens" not in endpoint.body([1], 5, ignore_eos=True)


def test_a_single_token_answer_is_reported_and_not_padded(trial, tmp_path):
    with serving(faults={3: "one token", 4: "cached"}) as mock:
        result = trial(mock, scenario="offline")
    notes = " ".join(result.notes)
    assert result.valid and "1 of 8 answers had fewer than two tokens" in notes
    assert "1 of 8 answers used a cached prompt" in notes
    assert result.tokens_per_s / result.qps == pytest.approx(7 * 4 / 8, rel=1e-3)
    assert read_summary(tmp_path).num_errors == 1


def test_a_hundred_quick_queries_at_p99_are_too_few_and_not_too_slow(trial):
    with serving() as mock:
        result = trial(mock, percentile=99, min_queries=100, options=TrialOptions(stops_early=True))
    assert result.outcome == "too few queries" and "needs 459" in result.reason


def test_a_valid_run_whose_queue_was_still_growing_says_so(trial):
    with serving(prefill_s=0.05, serial=True) as mock:
        result = trial(mock, qps=500)
    assert result.valid and "too short to show" in result.notes[-1]


def test_a_hopeless_run_stops_early(trial):
    with serving(prefill_s=0.2) as mock:
        options = TrialOptions(stops_early=True)
        result = trial(mock, qps=20, options=options, ttft_ms=50, percentile=99, min_queries=459)
    assert result.outcome == "too slow" and result.reason.startswith("TTFT")
    assert len(mock.requests) < 459


def test_offline_keeps_to_its_limit_of_streams(trial):
    with serving(prefill_s=0.02) as mock:
        result = trial(
            mock, options=TrialOptions(max_streams=3), scenario="offline", min_queries=12
        )
    assert result.valid and len(mock.requests) == 12 and 1 < mock.peak_open <= 3


def test_a_trace_keeps_its_order_and_bursts_and_is_marked_unofficial(trial):
    def as_trace(workload):
        times_s = np.repeat(np.arange(len(workload) // 4) * 10.0, 4)
        return replace(workload, arrivals_s=times_s, prompt_lens=np.arange(len(workload)) + 5)

    with serving() as mock:
        result = trial(mock, qps=7, change=as_trace)
    assert result.valid and "replayed without it" in result.notes[-1]
    lengths = [len(body["prompt"]) for body in mock.requests]
    assert sorted(lengths[:4]) == [5, 6, 7, 8] and sorted(lengths[4:]) == [9, 10, 11, 12]
    assert np.argmax(np.diff(mock.arrivals_s)) == 3
    assert result.tokens_per_s <= 8 * 4 / 1.0  # the second burst is due after one second


def test_a_load_generator_that_falls_behind_is_reported(trial):
    def freeze_once(progress, _):
        if not frozen:
            children = psutil.Process().children()
            frozen.extend(each for each in children if each.status() != psutil.STATUS_ZOMBIE)
            generator = next(
                each for each in frozen if "harness.mlperf.generator" in each.cmdline()
            )
            generator.suspend()
            time.sleep(0.4)
            generator.resume()

    frozen = []
    with serving() as mock:
        options = TrialOptions(on_progress=freeze_once)
        result = trial(mock, qps=20, options=options, ttft_ms=1000, min_duration_s=1.5)
    assert result.saturated and "load generator was saturated" in result.notes[0]


def test_the_api_key_is_sent_and_never_stored(trial, monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("SPLITSERVE_API_KEY", raising=False)
    with serving(api_key="sesame-1234", faults={7: "500"}) as mock:
        with pytest.raises(BadInput, match="wants an API key"):
            trial(mock)
        monkeypatch.setenv("SPLITSERVE_API_KEY", "sesame-1234")
        result = trial(mock)
    assert result.reason.endswith("HTTP 500: no Bearer <key>")
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/completions", "/v1/chat/completions"])
def test_a_url_may_be_written_in_any_of_the_usual_ways(tail):
    with serving() as mock:
        listing = list_models(mock.url.removeprefix("http://") + tail)
        assert (
            listing.models[0].id == "mock"
            and negotiate(listing, "mock").target.path == "/v1/completions"
        )


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:x", "a:b@127.0.0.1"])
def test_a_bad_url_is_refused_before_any_connection(url):
    with pytest.raises(BadInput):
        list_models(url)


def test_the_load_generator_dies_with_its_parent(tiny_model, tmp_path):
    with serving() as mock:
        command = ["bench", "--url", mock.url, "--model", tiny_model, "--workload", "12:4"]
        command += ["--qps", "5", "--out", tmp_path]
        code = "from harness.cli.main import main; main()"
        with subprocess.Popen([sys.executable, "-c", code, *command]) as parent:
            while not mock.requests:
                assert parent.poll() is None
                time.sleep(0.02)
            (generator,) = psutil.Process(parent.pid).children()
            os.kill(parent.pid, signal.SIGKILL)
        deadline = time.monotonic() + 20
        with pytest.raises(psutil.NoSuchProcess):
            while time.monotonic() < deadline:
                if generator.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(generator.pid)
                time.sleep(0.02)
