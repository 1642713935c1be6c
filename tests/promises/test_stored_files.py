"""What a release stored opens, whole, in every later one."""

import json
import tomllib

import msgspec
import pytest

from harness.cli.main import main
from harness.results import Results
from harness.spec_file import read_spec
from splitserve.config.deployment import Deployment
from splitserve.files import read_json, to_json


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


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("plan/results.json", Results),
        ("sweep/results.json", Results),
        ("deployment/deployment.json", Deployment),
    ],
)
def test_a_stored_document_opens_whole(released, name, kind):
    path = released / name
    assert_kept(json.loads(path.read_text()), json.loads(to_json(read_json(path, kind))))


def test_the_spec_opens_whole(released):
    path = released / "spec.toml"
    assert_kept(tomllib.loads(path.read_text()), msgspec.to_builtins(read_spec(path)))


@pytest.mark.parametrize("folder", ["plan", "sweep"])
def test_the_report_shows_every_stored_layout(released, folder, capsys):
    stored = json.loads((released / folder / "results.json").read_text())
    assert printed(capsys, "report", released / folder)["basis"] == stored["basis"]
    page = (released / folder / "report.html").read_text()
    for row in stored["layouts"]:
        assert row["layout"] in page
    assert f"{stored['layouts'][0]['tokens_per_s']:,.0f}" in page


@pytest.mark.parametrize(("folder", "target"), [("plan", "compose"), ("sweep", "shell")])
def test_deploy_writes_the_stored_settings(released, folder, target, capsys):
    out = released / "out"
    printed(capsys, "deploy", "--from", released / folder, "--target", target, "--out", out)
    best = json.loads((released / folder / "results.json").read_text())["layouts"][0]
    written = json.loads((out / "deployment.json").read_text())
    for stored, group in zip(best["groups"], written["groups"], strict=True):
        stored["engine"].pop("stream_interval")  # a sweep's may be coarser than a deployment's
        assert_kept(stored, group)


def test_calibrate_reads_the_stored_sweep(released, capsys):
    out = released / "new.json"
    assert printed(capsys, "calibrate", released / "sweep", "--out", out)["num_runs"] > 0


def test_the_stored_calibration_still_corrects_a_plan(released, capsys):
    plan = ["plan", "--model", "llama2-70b", "--device", "rtx-pro-6000", "--layout", "1A"]
    plan += ["--workload", "200:50", "--min-queries", "1000"]
    plain = printed(capsys, *plan)["layouts"][0]
    slower = printed(capsys, *plan, "--calibration", released / "calibration.json")["layouts"][0]
    assert 0.8 < slower["tokens_per_s"] / plain["tokens_per_s"] < 0.995
