"""Tables in a terminal."""

import sys

from harness.cli.tables import print_page


def test_a_narrow_terminal_cuts_no_figure_and_text_stays_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    figures = {f"figure {index}": [f"1,234,56{index}"] for index in range(4)}
    columns = {"layout": ["8A"], **figures, "empty": [""], "why": ["[bold]:smile: \x1b[2J"]}
    print_page("heading", columns, "", ["verdict"], ["[/a note]"])
    out = capsys.readouterr().out
    assert all(cell in out for [cell] in figures.values()) and "empty" not in out
    assert "[bold]:smile:" in out and "- [/a note]" in out and "\x1b" not in out
