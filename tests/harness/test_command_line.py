import re

import pytest

from harness.cli.flags import spec_from
from harness.cli.main import COMMANDS, main, parse_arguments


def test_two_kinds_of_device_need_counts(capsys):
    assert main(["plan", "--device", "h100", "--device", "b200"]) == 2
    assert (
        "--device is given twice: to mix kinds give each once with its count"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(("first", "is_told"), [("4", True), ("8", False)])
def test_of_a_repeated_flag_the_last_is_used_and_the_user_is_told(capsys, first, is_told):
    assert spec_from(parse_arguments(["plan", "--devices", first, "--devices", "8"])).devices == 8
    assert ("--devices is given twice" in capsys.readouterr().err) == is_told


def test_running_out_of_memory_is_a_failed_run_with_no_traceback(capsys, monkeypatch):
    monkeypatch.setattr("harness.cli.plan.run", lambda args: bytearray(2**60))
    assert main(["plan"]) == 1
    assert capsys.readouterr().err.startswith("splitserve: out of memory")


def help_of(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([*command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_opens_with_an_example_that_is_accepted(capsys, command):
    heading, example, _, usage, *_ = help_of(capsys, *command.split()).splitlines()
    assert heading == "example:" and usage.startswith(f"usage: splitserve {command}")
    assert parse_arguments(example.split()[1:]).command == (command or "plan")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_its_flags_in_short_groups(capsys, command):
    sections = re.split(r"^(\S.*):$", help_of(capsys, command), flags=re.M)[1:]
    flags = {
        title: re.findall(r"^  (--[\w-]+)", text, re.M)
        for title, text in zip(sections[::2], sections[1::2], strict=True)
    }
    assert max(map(len, flags.values())) <= 14
    assert "--model" not in flags["options"]
