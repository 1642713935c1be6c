"""Each kind of file that a command reads, when it is endless, too deep or too large."""

import gzip
import os
from pathlib import Path

import pytest

from tests.harness.mlperf.command import splitserve

STORED = Path(__file__).parents[2] / "promises/3baea85"
PLAN = ("plan", "--model", "llama3.1-8b", "--device", "h100", "--layout", "1A")
READERS = {
    "spec.toml": lambda path: ("plan", path),
    "results.json": lambda path: ("report", path),
    "calibration.json": lambda path: (*PLAN, "--calibration", path),
    "config.json": lambda path: ("plan", "--device", "h100", "--model", path.parent),
    "workload.jsonl": lambda path: (*PLAN, "--workload", path),
    "summary.txt": lambda path: ("bench", "--log", path),
    "accuracy.json": lambda path: ("accuracy", "--test06", "--log", path),
}


def refusal(path):
    outcome = splitserve(*READERS[path.name](path))
    assert outcome.code == 2 and len(outcome.err) < 500
    return outcome.err


def nested(depth):
    return "[" * depth + "]" * depth


def in_results(value):
    text = (STORED / "plan/results.json").read_text()
    return text.replace('"engine": {}', f'"engine": {{"key": {value}}}', 1)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")])
def test_a_pipe_or_an_endless_file_is_refused(tmp_path, name, make):
    make(tmp_path / name)
    assert "pipe" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused(tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2**33)
    assert "more than the limit" in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("spec.toml", lambda: f"layouts = {nested(5000)}", "nested more than 64 deep"),
        ("spec.toml", lambda: f"engine.key = {nested(100)}", "nested more than 64 deep"),
        ("spec.toml", lambda: "a." * 40_000 + "a = 1", "limit of 200 dots"),
        ("spec.toml", lambda: "devices = 0x" + "f" * 5000, "1,000 digits"),
        ("spec.toml", lambda: "".join(f"k{n} = word\n" for n in range(7000)), "is not TOML"),
        ("results.json", lambda: in_results(nested(100)), "nested more than 64 deep"),
        ("results.json", lambda: in_results(nested(50_000)), "is damaged"),
        ("results.json", lambda: in_results([{}] * 10**6), "2,000,000 values"),
        ("config.json", lambda: f'{{"rope_scaling": {nested(100)}}}', "nested more than 64 deep"),
        ("config.json", lambda: f'{{"key": {nested(50_000)}}}', "is not a model's config"),
        ("summary.txt", lambda: "\n" * 2_000_000, "1,000,000 lines"),
        ("summary.txt", lambda: gzip.compress(b"a" * 2**22) * 17, "bytes when unpacked"),
        ("accuracy.json", lambda: str([{}] * 1_000_001), "1,000,000 answers"),
    ],
)
def test_a_file_that_is_too_much_to_parse_is_refused(tmp_path, name, make, cause):
    content = make()
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in refusal(tmp_path / name)
