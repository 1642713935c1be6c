"""Whole sweeps of emulated workers under real LoadGen, in trials of a second or two."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from msgspec import structs

from deploy.doctor import Findings
from harness.mlperf.logs import read_summary
from harness.mlperf.trial import TrialOptions
from harness.results import read_results
from harness.sweep import trial_runner
from harness.sweep.candidates import candidates
from harness.sweep.deadline import Deadline
from harness.sweep.trial_runner import TrialRunner
from harness.workload.load import load_workload
from splitserve.config.deployment import Deployment
from splitserve.config.spec import Spec
from splitserve.files import read_json
from splitserve.output_folder import OutputFolder
from tests.harness.mlperf.command import command_line, splitserve

# Prefill takes a third of a second, so a run of a few queries finds the limit with little CPU.
KEYS = {
    "model": "llama2-70b",
    "device": "rtx-pro-6000",
    "devices": 2,
    "backend": "emulated",
    "workload": "2000:4",
    "ttft_ms": 1500,
    "tpot_ms": 2000,
    "percentile": 50,
    "min_duration_s": 1.5,
    "precision": 0.9,
}
FLAGS = [word for key, value in KEYS.items() for word in (f"--{key.replace('_', '-')}", value)]
PREFILL_CANNOT_START = """
import os, sys

if "prefill" in sys.orig_argv:
    print("RuntimeError: no memory for the weights", file=sys.stderr, flush=True)
    os._exit(1)
"""


def finished_trials(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("layouts/*/trial-*/trial.json")}


def are_gone(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(lives, processes))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A sweep that was killed in its second trial, and then run to its end."""
    folder = tmp_path_factory.mktemp("sweep")
    words = ("sweep", *FLAGS, "--layout", "2A", "--layout", "1p1d", "--out", folder, "--json")
    with subprocess.Popen(command_line(*words), stderr=subprocess.DEVNULL) as first:
        while not any(folder.glob("layouts/*/trial-02/mlperf_log_detail.txt")):
            assert first.poll() is None
            time.sleep(0.02)
        children = psutil.Process(first.pid).children(recursive=True)
        os.kill(first.pid, signal.SIGKILL)
    assert are_gone(children)
    before = finished_trials(folder)
    launches, launched = [], trial_runner.launched

    def recorded(deployment, *args, **options):
        launches.append(deployment)
        return launched(deployment, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial_runner, "launched", recorded)
        return folder, words, before, splitserve(*words), launches


def test_a_killed_sweep_resumes_without_repeating_a_finished_trial(resumed):
    folder, _, before, outcome, _ = resumed
    assert outcome.code == 0 and f"Resuming: {len(before)} finished" in outcome.err
    assert before and before.items() < finished_trials(folder).items()
    for row in outcome.document["layouts"]:
        assert len({point["qps"] for point in row["points"]}) == len(row["points"])


def test_each_layout_has_loadgens_own_figure_beside_the_prediction(resumed):
    folder, _, _, outcome, _ = resumed
    results = read_results(folder)
    assert (results.basis, results.best) == ("emulated", outcome.document["best"])
    assert {row.layout for row in results.layouts} == {"2A", "1P+1D"}
    for row in results.layouts:
        logs = folder.glob(f"layouts/{row.layout}/trial-*/mlperf_log_summary.txt")
        valid = [read_summary(log) for log in logs if "is : VALID" in log.read_text()]
        assert row.tokens_per_s == max(valid, key=lambda each: each.target_qps).tokens_per_s
        assert row.valid and row.predicted.qps > 0 and row.stages.prefill_ms > 100
        assert row.ttft_median_ms > 100 and row.tpot_median_ms > 0 and row.tuned
    assert "an estimated" in outcome.err and results.best in (folder / "report.html").read_text()


def test_the_winner_is_confirmed_with_the_very_deployment_that_deploy_writes(resumed, tmp_path):
    folder, _, _, _, launches = resumed
    results = read_results(folder)
    winner, other = results.layouts
    splitserve("deploy", "--from", folder, "--target", "shell", "--out", tmp_path)
    written = read_json(tmp_path / "deployment.json", Deployment)
    *searched, confirmed = launches
    assert all(each.benchmark for each in searched) and not confirmed.benchmark
    here = {"network": written.network, "checkpoint": written.checkpoint}
    assert structs.replace(confirmed, **here) == written
    assert winner.confirmed.qps <= winner.qps and other.confirmed is None
    assert "with admission on" in results.verdict
    assert [row.groups[-1].admission.qps for row in results.layouts] == [winner.qps, other.qps]


def test_a_finished_sweep_runs_nothing_and_a_changed_spec_is_refused(resumed):
    folder, words, _, outcome, _ = resumed
    before = finished_trials(folder)
    assert splitserve(*words, "--budget", "1h").document["layouts"] == outcome.document["layouts"]
    for change, message in (
        (("--ttft-ms", 900), "ttft_ms was 1500.0 and is 900.0"),
        (("--workload", "2000:5"), "requests differ"),
    ):
        refused = splitserve(*words, *change)
        assert refused.code == 2 and message in refused.err
    with OutputFolder(folder, "sweep").locked():
        assert "another splitserve command" in splitserve(*words).err
    assert finished_trials(folder) == before


def test_a_layout_that_cannot_start_is_recorded_and_a_link_over_tcp_is_warned_of(
    tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(PREFILL_CANNOT_START)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("UCX_TLS", "tcp")
    folder, others = tmp_path / "out", set(psutil.Process().children(recursive=True))
    layouts = ("--layout", "2P+1D", "--layout", "1A", "--devices", 3, "--scenario", "offline")
    outcome = splitserve("sweep", *FLAGS, *layouts, "--out", folder)
    assert are_gone(set(psutil.Process().children(recursive=True)) - others)
    results = read_results(folder)
    measured, broken = results.layouts
    assert (outcome.code, measured.layout, measured.valid) == (0, "1A", True)
    assert outcome.err.index("2P+1D cannot run") < outcome.err.index("trial-01: VALID")
    assert not broken.valid and "did not start" in broken.limited_by
    assert "no memory" in broken.error and "no memory" in (folder / broken.log).read_text()
    link = read_json(folder / "doctor.json", Findings).link
    assert link.over_tcp and link.nixl_gb_per_s > 0
    assert any("fallen back to TCP" in note and "UCX_TLS" in note for note in results.notes)


def test_a_budget_with_no_room_measures_nothing_and_still_lists_every_layout(tmp_path):
    outcome = splitserve("sweep", *FLAGS, "--budget", "1s", "--out", tmp_path, "--json")
    rows = outcome.document["layouts"]
    assert (outcome.code, outcome.document["best"]) == (1, None) and not finished_trials(tmp_path)
    assert {"2A", "1P+1D", "1P+1A"} <= {row["layout"] for row in rows}
    assert all("not measured" in row["limited_by"] and not row["tokens_per_s"] for row in rows)


def test_a_trial_is_not_slowed_by_the_one_before_and_a_dead_worker_fails_only_its_own(tmp_path):
    spec = Spec(**KEYS | {"layouts": ("1P+1D",), "min_duration_s": None, "min_queries": 7})
    workload = load_workload(spec)
    (candidate,), _ = candidates(spec, workload)
    runner = TrialRunner(candidate.deployment, workload, tmp_path, Deadline(), print)

    def attempt(name, spec, qps, on_progress=lambda *_: None):
        options = TrialOptions(stops_early=True, on_progress=on_progress)
        return runner.run_trial(spec, qps, tmp_path / name, options)

    def kill_prefill(*_):
        for child in psutil.Process().children(recursive=True):
            if child.status() != psutil.STATUS_ZOMBIE and "prefill" in child.cmdline():
                child.kill()

    try:
        killed = attempt("killed", spec, 4, kill_prefill)
        before = attempt("before", spec, 4)
        # This leaves half a minute of prefill behind it when it is stopped.
        flood = attempt("flood", structs.replace(spec, min_queries=100), 500)
        after = attempt("after", spec, 4)
    finally:
        runner.close()
    assert killed.outcome == "failed" and killed.process_died
    assert "in mid-trial: prefill" in killed.reason and runner.has_served
    assert flood.outcome == "too slow" and flood.limited_by.startswith("TTFT")
    assert before.valid and after.valid and len(list(tmp_path.glob("launch-*"))) == 2
    assert after.stages.prefill_ms == pytest.approx(before.stages.prefill_ms, rel=0.5)
