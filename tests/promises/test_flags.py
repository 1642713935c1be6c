"""A command line that worked with a release works later, unless the changelog says otherwise."""

import json
from pathlib import Path

import pytest

from harness.cli.main import parse_arguments

FLAGS = json.loads((Path(__file__).parent / "format-1/flags.json").read_text())
REQUIRED = {
    "accuracy": {"--out": "1"},
    "bench": {"--url": "1"},
    "deploy": {"--target": "shell", "--out": "1"},
    "resplit": {"--layout": "1A"},
    "submission": {"folder": None, "--out": "1", "--submitter": "1", "--system": "1"},
    "sweep": {"--out": "1"},
}
EXCLUSIVE = {("bench", "--log"): "--url"}


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_taken_with_every_choice(command):
    for flag, values in FLAGS[command].items():
        for value in values or [None]:
            given = REQUIRED.get(command, {}) | {flag: value}
            given.pop(EXCLUSIVE.get((command, flag)), None)
            words = [word for pair in given.items() for word in pair if word is not None]
            assert parse_arguments([command, *words]).command == command


@pytest.mark.parametrize(
    "line",
    [
        "serve --no-no-auth",
        "deploy --target shell --out 1 --no-no-auth",
        "serve --served-model 1",  # nor as the start of --served-model-name
        "bench --url 1 --served-model 1",
        "report --from 1",
        "calibrate --from 1",
    ],
)
def test_a_removed_flag_is_refused_by_name(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(line.split())
    flag = [word for word in line.split() if word.startswith("--")][-1]
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err
