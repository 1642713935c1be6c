"""What a release stored opens, whole, in every later one."""

import json
import tomllib
from pathlib import Path

import msgspec

from deploy.doctor import Findings
from harness.cli.main import main
from harness.mlperf.logs import read_summary
from harness.mlperf.records import Performance
from harness.mlperf.verdict import Trial
from harness.plan.costs.calibration import Calibration
from harness.results import Results, Sizing, read_results
from harness.spec_file import read_spec
from harness.sweep.store import Settings, _Identity
from splitserve.config.deployment import Deployment
from splitserve.files import read_json, to_json
from tests.harness.mlperf.command import splitserve

DEMO = Path(__file__).parents[2] / "examples/demo.toml"
NOT_OURS = ("mlperf_log", "flags.json")
KINDS = {
    "results.json": Results,
    "deployment.json": Deployment,
    "calibration.json": Calibration,
    "sweep.json": _Identity,
    "doctor.json": Findings,
    "settings.json": Settings,
    "performance.json": Performance,
    "trial.json": Trial,
}


def assert_kept(stored, read, path="top"):
    """Later formats may add keys, but every stored value must still be there."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in read, f"{path}.{key} is lost"
            assert_kept(value, read[key], f"{path}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(stored, read, strict=True)):
            assert_kept(*pair, f"{path}[{index}]")
    else:
        assert read == stored, path


def printed(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_stored_document_opens_whole(released):
    paths = [path for path in released.rglob("*.json") if not path.name.startswith(NOT_OURS)]
    assert {path.name for path in paths} == set(KINDS)
    for path in paths:
        kind = Sizing if path.parent.name == "size" else KINDS[path.name]
        read = json.loads(to_json(read_json(path, kind)))
        assert_kept(json.loads(path.read_text()), read, str(path))


def test_each_valid_trial_has_the_figure_of_its_stored_log(released):
    trials = {path.parent: read_json(path, Trial) for path in released.rglob("trial.json")}
    rates = {folder: trial.tokens_per_s for folder, trial in trials.items() if trial.valid}
    assert rates and rates == {folder: read_summary(folder).tokens_per_s for folder in rates}


def test_the_spec_opens_whole(released):
    path = released / "spec.toml"
    assert_kept(tomllib.loads(path.read_text()), msgspec.to_builtins(read_spec(path)))


def stored_results(released):
    """By folder. Of a sizing, the plan of its cheapest offer."""
    found = {path.parent: json.loads(path.read_text()) for path in released.glob("*/results.json")}
    assert len(found) >= 2
    return {
        at: each["offers"][0]["plan"] if "offers" in each else each for at, each in found.items()
    }


def test_the_commands_get_stored_results_whole(released):
    for folder, stored in stored_results(released).items():
        assert_kept(stored, json.loads(to_json(read_results(folder))), folder.name)


def test_the_report_shows_every_stored_layout_and_keeps_the_page_that_was_there(released, capsys):
    for folder, stored in stored_results(released).items():
        (folder / "report.html").write_text("with my remarks")
        assert printed(capsys, "report", folder)["basis"] == stored["basis"]
        page = (folder / "report.html").read_text()
        for row in stored["layouts"]:
            assert row["layout"] in page
        assert f"{stored['layouts'][0]['tokens_per_s']:,.0f}" in page
        assert (folder / "earlier-1/report.html").read_text() == "with my remarks"


def test_deploy_writes_the_stored_settings(released, capsys):
    out = released / "deployment"  # the stored one, and then our own
    earlier = (out / "deployment.json").read_bytes()
    for folder, results in stored_results(released).items():
        target = "shell" if folder.name == "sweep" else "compose"
        printed(capsys, "deploy", "--from", folder, "--target", target, "--out", out)
        written = json.loads((out / "deployment.json").read_text())
        for stored, group in zip(results["layouts"][0]["groups"], written["groups"], strict=True):
            stored["engine"].pop("stream_interval")  # a sweep's may be coarser than a deployment's
            assert group["engine"]["max_seq_len"] >= stored["engine"].pop("max_seq_len")
            for key in ("num_blocks", "kv_share"):  # a longer limit's tables take from the pool
                if pool := stored["engine"].pop(key, None):
                    assert 0.99 * pool < group["engine"][key] <= pool
            assert_kept(stored, group)
    assert (out / "earlier-1/deployment.json").read_bytes() == earlier


def test_a_stored_sweep_resumes_with_its_trials_and_settings_and_loses_no_file(released):
    folder = released / "sweep"
    before, num_trials = read_results(folder), len(list(folder.glob("layouts/*/trial-*")))
    for name in ("layouts.csv", "layouts/2A/trial-05/notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"my {name}")
    contents = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert not splitserve("report", folder).code  # which gives the folder a record
    outcome = splitserve("sweep", DEMO, "--budget", "1s", "--out", folder)
    assert outcome.code == 0 and f"Resuming: {num_trials} finished trials" in outcome.err
    for old, new in zip(before.layouts, read_results(folder).layouts, strict=True):
        assert (new.layout, new.tokens_per_s) == (old.layout, old.tokens_per_s)
        assert new.points == old.points
        assert [each.engine for each in new.groups] == [each.engine for each in old.groups]
    assert contents <= {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_calibrate_reads_the_stored_sweep(released, capsys):
    out = released / "new.json"
    assert printed(capsys, "calibrate", released / "sweep", "--out", out)["num_runs"] > 0


def test_the_stored_calibration_still_corrects_a_plan(released, capsys):
    path = released / "calibration.json"
    stored = json.loads(path.read_text())
    plan = ["plan", "--model", stored["model"], "--device", stored["device"], "--layout", "1A"]
    plan += ["--workload", "64:16", "--scenario", "offline", "--min-queries", "1000"]
    plain = printed(capsys, *plan)["layouts"][0]
    corrected = printed(capsys, *plan, "--calibration", path)["layouts"][0]
    slowdown = plain["tokens_per_s"] / corrected["tokens_per_s"]
    factors = stored["correction"]["step_factor"], stored["correction"]["work_factor"]
    assert 0.98 * min(factors) < slowdown < 1.02 * max(factors) and abs(slowdown - 1) > 0.005
