import runpy

_SOURCE = """
from harness.plan.simulator.compiling import compiled, entry_point
twice = compiled(lambda number: 2 * number)
@entry_point
def run(number):
    return twice(number)
"""


def test_a_first_run_says_once_that_it_is_compiling_and_a_second_is_silent(tmp_path, capsys):
    (tmp_path / "first.py").write_text(_SOURCE)
    for times_said in (1, 0):
        assert runpy.run_path(str(tmp_path / "first.py"), run_name=__name__)["run"](2) == 4
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("Compiling the simulator")) == ("", times_said)
