import pytest

from harness.cli.flags import spec_from
from harness.cli.main import main, parse_arguments


def test_two_kinds_of_device_are_refused(capsys):
    assert main(["plan", "--device", "h100", "--device", "b200"]) == 2
    assert "--device is given twice, as h100 and as b200" in capsys.readouterr().err


@pytest.mark.parametrize(("first", "is_told"), [("4", True), ("8", False)])
def test_of_a_repeated_flag_the_last_is_used_and_the_user_is_told(capsys, first, is_told):
    assert spec_from(parse_arguments(["plan", "--devices", first, "--devices", "8"])).devices == 8
    assert ("--devices is given twice" in capsys.readouterr().err) == is_told


def test_running_out_of_memory_is_a_failed_run_with_no_traceback(capsys, monkeypatch):
    monkeypatch.setattr("harness.cli.plan.run", lambda args: bytearray(2**60))
    assert main(["plan"]) == 1
    assert capsys.readouterr().err.startswith("splitserve: out of memory")
