"""A command line that worked with a release works with every later one."""

import json
from pathlib import Path

import pytest

from harness.cli.flags import spec_from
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


def test_no_no_auth_overrides_the_spec_but_is_not_in_the_help(tmp_path, capsys):
    (spec := tmp_path / "spec.toml").write_text("no_auth = true")
    assert spec_from(parse_arguments(["serve", str(spec)])).no_auth
    assert not spec_from(parse_arguments(["serve", str(spec), "--no-no-auth"])).no_auth
    assert spec_from(parse_arguments(["serve", "--no-auth"])).no_auth
    with pytest.raises(SystemExit):
        parse_arguments(["serve", "--help"])
    shown = capsys.readouterr().out
    assert "--no-auth" in shown and "--no-no-auth" not in shown
