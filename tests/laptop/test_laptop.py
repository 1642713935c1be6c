"""The commands with only the packages that a Mac installs, and without the calls that it lacks."""

import json
import os
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.cli.main import COMMANDS
from tests.harness.mlperf.command import command_line, splitserve
from tests.harness.mlperf.mock_server import serving
from tests.harness.workload.official_shape import openorca_frame

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MAC = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"}
STACK = {"ai-dynamo-runtime", "nixl-cu12", "torch"}
GPUS = ("--model", "llama3.1-8b", "--workload", "500:50", "--min-queries", 500)


def installed(lines, system):
    """The packages that these requirements bring, with what those require."""
    found, waiting = set(), list(lines)
    while waiting:
        wanted = Requirement(waiting.pop())
        name = canonicalize_name(wanted.name)
        if name not in found and (not wanted.marker or wanted.marker.evaluate(system)):
            found.add(name)
            waiting += metadata.requires(name) or ()
    return found


@pytest.fixture(scope="module")
def mac(tmp_path_factory):
    """Runs a command in a virtual environment that links to the Mac's share of this one."""
    home = tmp_path_factory.mktemp("mac")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for package in map(metadata.distribution, installed(PROJECT["dependencies"], MAC)):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    fields = ["Name: splitserve", f"Version: {PROJECT['version']}"]
    fields += [f"Requires-Dist: {line}" for line in PROJECT["dependencies"]]
    (packages / "splitserve-0.dist-info").mkdir()
    (packages / "splitserve-0.dist-info/METADATA").write_text("\n".join(fields))
    (packages / "splitserve.pth").write_text(str(ROOT))
    shutil.copy(Path(__file__).with_name("like_macos.py"), packages / "sitecustomize.py")

    def run(*words, code=0, script=None):
        arguments = ["-c", script] if script else command_line(*words)[1:]
        done = subprocess.run(
            [home / "bin/python", *arguments],
            cwd=home,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def plan(mac, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    mac("plan", *GPUS, "--device", "h100", "--devices", 2, "--out", folder)
    return folder


def test_only_linux_installs_the_serving_stack():
    assert not STACK & installed(PROJECT["dependencies"], MAC)
    direct = {Requirement(line).name: Requirement(line).marker for line in PROJECT["dependencies"]}
    assert {name for name, marker in direct.items() if marker and marker.evaluate()} == STACK


@pytest.mark.parametrize(
    "line",
    [
        "import dynamo",
        "import nixl_cu12",
        "import torch",
        "os.sched_getaffinity(0)",
        "open('/proc/cpuinfo')",
        "ctypes.CDLL(None).prctl",
    ],
)
def test_the_stand_in_lacks_what_a_mac_lacks(mac, line):
    mac(script=f"import ctypes, os\ntry: {line}\nexcept Exception: exit(3)", code=3)


def test_a_plan_is_that_of_linux_and_has_its_report(mac, plan, tmp_path):
    here = splitserve("plan", *GPUS, "--device", "h100", "--devices", 2, "--json").document
    assert json.loads((plan / "results.json").read_text())["layouts"] == here["layouts"]
    mac("report", plan, "--out", tmp_path)
    assert here["best"] in (tmp_path / "report.html").read_text()


def test_a_fleet_is_sized_for_a_pickled_workload(mac, tmp_path):
    openorca_frame((300, 500)).to_pickle(tmp_path / "a.pkl")
    words = (*GPUS[:2], "--checkpoint", tmp_path, "--workload", tmp_path / "a.pkl", *GPUS[4:])
    done = mac("size", *words, "--qps", 5, "--offer", "h100:2", "--devices", 2, "--json")
    assert json.loads(done.stdout)["offers"][0]["price_per_hour"] == 2


def test_an_endpoint_is_measured_under_loadgen(mac, tiny_model, tmp_path):
    words = ("--model", tiny_model, "--workload", "12:4", "--percentile", 50, "--min-queries", 8)
    words += ("--tpot-ms", 5_000, "--ttft-ms", 20_000, "--qps", 100, "--out", tmp_path, "--json")
    with serving() as mock:
        assert json.loads(mac("bench", "--url", mock.url, *words).stdout)["valid"]
    assert "Result is : VALID" in (tmp_path / "mlperf_log_summary.txt").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "--target shell --layout 1P+1D --backend vllm --tool-call-parser hermes",
        "--target compose --layout 1P+1D --backend embedded --weights bf16",
        "--target kubernetes --layout 2A",
    ],
)
def test_a_deployment_and_its_image_are_those_that_linux_writes(mac, plan, tmp_path, words):
    mac("deploy", "--from", plan, *words.split(), "--out", tmp_path / "mac")
    assert not splitserve("deploy", "--from", plan, *words.split(), "--out", tmp_path / "here").code
    theirs, ours = (
        {file.name: file.read_bytes() for file in (tmp_path / name).glob("[!.]*")}
        for name in ("mac", "here")
    )
    if "launch.sh" in ours:
        python = os.fsencode(command_line()[0])
        ours["launch.sh"] = ours["launch.sh"].replace(python, b"python3")
    pins, our_pins = (set(each.pop("requirements.txt").decode().split()) for each in (theirs, ours))
    assert theirs == ours and pins >= our_pins
    wanted = STACK if "embedded" in words else {"ai-dynamo-runtime"}
    assert STACK & {pin.partition("==")[0] for pin in pins} == wanted


@pytest.mark.parametrize(
    "line",
    [
        "serve",
        "sweep --out run",
        "status",
        "resplit --layout 1A",
        "doctor",
        "accuracy --layout 1A --out run",
        "submission run --out tree --submitter a --system b",
        "plan --model TINY",
    ],
)
def test_the_rest_say_that_they_need_linux(mac, tiny_model, line):
    assert "needs Linux" in mac(*line.replace("TINY", str(tiny_model)).split(), code=2).stderr


def test_every_command_loads_to_give_its_help(mac):
    mac(script="\n".join(f"import harness.cli.{name}" for name in COMMANDS))
