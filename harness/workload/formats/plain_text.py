"""Text with a prompt on each line, unless it is plainly something else."""

import re
from collections.abc import Iterator

from harness.text_file import TextFile
from harness.workload.limits import lines_of
from splitserve.errors import BadInput

_NUMBER = r"[-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|Inf|NaN)"
_METRIC = re.compile(
    rf"# (?:HELP|TYPE) [\w:]+ |[a-zA-Z]++[_:][\w:]*+(?:\{{.*\}})? {_NUMBER}(?: \d+)?\s*$"
)
_OTHER_TEXT = {
    "a program's log": (
        r"(?:\(.{0,40}\) )?\W{0,3}(?:\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:|\d\d:\d\d:\d\d|"
        r"(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR)\b|\d+\.\d+\.\d+\.\d+\b)"
    ),
    "settings": r"\s*(?:- )?[a-z_][\w.-]*+(?::(?: \S*)?|\s?=\s?\S+)\s*$|\w++=\S+ \w+=",
    "markup": r"\s*<[?!/]?[A-Za-z].*>\s*$",
    "a table without known columns": r"[^\s,;|]*+(?:[,;|\t][^\s,;|]*+){2,}\s*$",
}


def is_metrics(head: str) -> bool:
    """Whether it begins as a dump of Prometheus metrics does."""
    return _is_mostly(_METRIC, head)


def prompt_lines(source: TextFile, head: str) -> Iterator[tuple[int, str]]:
    for what, pattern in _OTHER_TEXT.items():
        if _is_mostly(re.compile(pattern), head):
            raise BadInput(
                f"it looks like {what}, and not like prompts: if each line is one, "
                'save them as JSON Lines of {"prompt": ...}'
            )
    for number, line in enumerate(lines_of(source), 1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _is_mostly(pattern: re.Pattern[str], head: str) -> bool:
    lines = [line for line in head.splitlines() if line.strip()]
    return 2 * sum(bool(pattern.match(line)) for line in lines) > len(lines)
