"""Every command that writes, in folders that hold what it did not write."""

import functools
import os
import random
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from harness.plan import api, sizing
from harness.plan.calibrate import calibrating
from harness.results import Sizing
from harness.sweep import run
from splitserve.files import read_json
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/promises/3baea85"
SMALL = ("--model", "llama3.1-8b", "--layout", "1A", "--workload", "200:8", "--min-queries", 500)
COMMANDS = ("plan", "size", "sweep", "bench", "report", "deploy", "calibrate", "accuracy")
COMMANDS += ("scores", "submission")
FAULTS = ("none", "edit", "foreign", "link", "no record")


def once(function):
    """The planner's answer is the same each time, and takes most of a command's time."""
    answers = []

    def remembered(*args, **options):
        answers[:] = answers or [function(*args, **options)]
        return answers[0]

    return remembered


@pytest.fixture(scope="module")
def commands(tiny_model, tmp_path_factory):
    """Runs a command into a folder. `commands.clean(name)` is the folder of an undisturbed run."""
    root = tmp_path_factory.mktemp("clean")

    @functools.cache
    def clean(name):
        if name == "sweep":  # which is resumed, so that it has trials and need run none
            shutil.copytree(STORED / "sweep", root / name)
        (root / name).mkdir(exist_ok=True)
        outcome = command(name, root / name)
        assert outcome.code == 0, outcome.err
        return root / name

    def command(name, out, *more):
        sample = ("--model", tiny_model, "--workload", "sample", "--max-output-tokens", 4)
        quick = ("--percentile", 50, "--ttft-ms", 20_000, "--tpot-ms", 5_000, "--min-queries", 8)
        names = ("--submitter", "Org", "--system", "box")
        words = {
            "plan": lambda: ("plan", *SMALL, "--device", "h200"),
            "size": lambda: ("size", *SMALL, "--offer", "h200:3", "--qps", 1),
            "sweep": lambda: ("sweep", ROOT / "examples/demo.toml", "--budget", "1s"),
            "bench": lambda: ("bench", "--url", mock.url, *sample, *quick, "--qps", 200),
            "report": lambda: ("report", STORED / "plan"),
            "deploy": lambda: ("deploy", "--from", STORED / "plan", "--target", "shell"),
            "calibrate": lambda: ("calibrate", STORED / "sweep"),
            "accuracy": lambda: ("accuracy", "--url", mock.url, *sample),
            "scores": lambda: ("accuracy", "--log", clean("accuracy") / "accuracy", *sample),
            "submission": lambda: ("submission", clean("bench"), clean("accuracy"), *names),
        }[name]()
        return splitserve(*words, "--out", out, *more)

    command.clean = clean
    with serving() as mock, pytest.MonkeyPatch.context() as patch:
        slow = {api: "plan", sizing: "size_fleet", calibrating: "calibrate", run: "candidates"}
        for module, name in slow.items():
            patch.setattr(module, name, once(getattr(module, name)))
        yield command


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() or path.is_symlink())
    return {
        path.relative_to(folder): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in files
    }


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def assert_refused(command, folder, message):
    before, outcome = contents(folder), command()
    assert outcome.code == 2 and message in outcome.err, outcome.err
    assert contents(folder) == before


@pytest.mark.parametrize("name", COMMANDS)
def test_every_foreign_and_edited_byte_is_found_again(commands, tmp_path, name):
    clean = commands.clean(name)
    own = sorted(path for path in contents(clean) if not path.name.startswith("."))
    chance, codes = random.Random(name), set()
    for number, fault in enumerate([*FAULTS, "edit", "foreign", "link"]):
        out, users = tmp_path / str(number) / "out", {}
        if fault != "foreign":
            shutil.copytree(clean, out)
        places = [each.with_name(f"notes-{each.name}") for each in chance.choices(own, k=3)]
        places += [Path(each, "notes.txt") for each in ("trial-02", "earlier-1", "TEST06")]
        for place in places:
            users[out / place] = chance.randbytes(20)
        for place in chance.sample(own, 0 if fault == "none" else (len(own) + 2) // 3):
            if fault == "foreign":
                users[out / place] = chance.randbytes(20)
            elif fault == "link":
                users[out.parent / "linked" / place] = (out / place).read_bytes()
                (out / place).unlink()
                (out / place).symlink_to(out.parent / "linked" / place)
            else:  # JSON stays readable
                users[out / place] = (out / place).read_bytes() + b" " * chance.randint(1, 99)
        for path, content in users.items():
            put(path, content)
        for record in out.glob(".*") if fault == "no record" else ():
            record.unlink()
        before = contents(out.parent)

        outcome = commands(name, out)

        after = contents(out.parent)
        codes.add(outcome.code)
        assert outcome.code == 0 or (fault != "none" and after == before), outcome.err
        assert outcome.code == 0 or fault != "no record" or name == "report", outcome.err
        for path, content in users.items():
            if path.exists() and path.read_bytes() == content:
                continue
            aside = out / "earlier-2" / path.relative_to(out)
            assert fault == "no record" and aside.read_bytes() == content, (fault, path)
        links = {path: target for path, target in before.items() if isinstance(target, str)}
        assert links.items() <= after.items()
    assert codes == {0, 2}


@pytest.mark.parametrize(
    ("name", "users"),
    [
        ("bench", ["trial-01/notes.txt", "user.conf", "mlperf_log_summary.txt"]),
        ("sweep", ["layouts/2A/trial-01/notes.txt"]),
        ("plan", ["report.html"]),
        ("accuracy", ["accuracy/mlperf_log_accuracy.json"]),
    ],
)
def test_a_users_file_in_the_way_is_refused_before_any_writing(commands, tmp_path, name, users):
    for each in users:
        put(tmp_path / each, b"mine")
    assert_refused(lambda: commands(name, tmp_path), tmp_path, "has no record of it")


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    ("name", "there"),
    [
        *(("report", "sweep"), ("size", "plan"), ("plan", "size"), ("plan", "sweep")),
        *(("sweep", "plan"), ("plan", "report"), ("bench", "deploy"), ("deploy", "bench")),
    ],
)
def test_another_commands_results_are_refused(commands, tmp_path, name, there, has_record):
    left_out = None if has_record else shutil.ignore_patterns(".*")
    out = shutil.copytree(commands.clean(there), tmp_path / "out", ignore=left_out)
    assert_refused(lambda: commands(name, out), out, "give another --out")


def test_commands_whose_files_differ_share_a_folder(commands, tmp_path):
    for name in ("plan", "deploy", "calibrate", "scores", "submission", "plan", "deploy"):
        assert commands(name, tmp_path).code == 0
    assert splitserve("report", tmp_path).code == 0 and not list(tmp_path.glob("earlier-*"))


def test_no_report_of_earlier_results_is_left_beside_new_ones(commands, tmp_path, monkeypatch):
    out = shutil.copytree(commands.clean("size"), tmp_path / "out")
    assert "Every offer" in (out / "report.html").read_text()
    no_fleet = structs.replace(read_json(out / "results.json", Sizing), best=None)
    monkeypatch.setattr(sizing, "size_fleet", lambda *_: no_fleet)
    assert commands("size", out).code == 0
    assert [path.name for path in out.glob("[!.]*")] == ["results.json"]


def test_a_user_conf_that_bench_reads_stays_as_it_was(commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "user.conf", mine := b"*.Server.target_qps = 200  # mine\n")
    assert commands("bench", ".", "--user-conf", "user.conf").code == 0
    assert (tmp_path / "user.conf").read_bytes() == mine


@pytest.mark.parametrize("reference", [".", "accuracy/mlperf_log_accuracy.json"])
def test_an_accuracy_run_does_not_replace_its_own_reference(commands, tmp_path, reference):
    out = shutil.copytree(commands.clean("accuracy"), tmp_path / "out")
    again = functools.partial(commands, "accuracy", out, "--reference", out / reference)
    assert_refused(again, out, "would replace --reference")


def test_edits_to_a_deployment_survive_and_so_does_a_file_of_another_target(commands, tmp_path):
    def deploy(target):
        return lambda: commands("deploy", tmp_path, "--target", target, "--layout", "1A")

    assert deploy("shell")().code == 0
    put(tmp_path / "compose.yaml", b"mine")
    assert_refused(deploy("compose"), tmp_path, "compose.yaml exists")
    assert deploy("kubernetes")().code == 0
    assert (tmp_path / "compose.yaml").read_text() == "mine"
    assert not (tmp_path / "launch.sh").exists()
    with (tmp_path / "kubernetes.yaml").open("a") as file:
        file.write("# mine\n")
    for target in ("kubernetes", "shell"):
        assert_refused(deploy(target), tmp_path, "kubernetes.yaml has changed")


def test_a_fresh_sweep_keeps_the_earlier_one_whole(commands, tmp_path):
    out = shutil.copytree(commands.clean("sweep"), tmp_path / "out")
    layouts, results = contents(out / "layouts"), (out / "results.json").read_bytes()
    assert commands("sweep", out, "--fresh").code == 1  # its budget has room for no trial
    assert contents(out / "earlier-2/layouts") == layouts and not (out / "layouts").exists()
    assert (out / "earlier-2/results.json").read_bytes() == results
