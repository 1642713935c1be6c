"""The one table of figures, docs/benchmarks.md. Each benchmark rewrites its own section."""

import fcntl
import os
import re
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NoReturn

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_HEADER = ("Measure", "splitserve", "Peer", "Machine's limit", "Ratio", "Target", "Basis")


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    peer: str
    limit: str
    ratio: str
    target: str
    basis: str  # measured, emulated or predicted


def record(name: str, rows: list[Row], variant: str = "") -> None:
    """Print the rows of `python -m benchmarks.<name>`, and put them in the page.

    Each `variant`, such as a kind of CPU, keeps a table of its own.
    """
    lines = [_HEADER, ("---",) * len(_HEADER), *map(astuple, rows)]
    table = "".join("| " + " | ".join(line) + " |\n" for line in lines)
    print(table)
    label = f"{name} {variant}".strip()
    opening, closing = f"<!-- {label} -->\n", f"<!-- /{label} -->\n"
    section = f"{opening}{table}\n`python -m benchmarks.{name}` on {_machine()}.\n{closing}"
    with PAGE.open("r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        before, found, rest = page.read().partition(opening)
        text = before + section + rest.partition(closing)[2] if found else f"{before}\n{section}"
        page.seek(0)
        page.write(text)
        page.truncate()


def skip(reason: str) -> NoReturn:
    """Succeeds, so that the benchmarks after this one still run."""
    print(f"skipped, and its recorded figures left as they were: {reason}", file=sys.stderr)
    sys.exit(0)


def _machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    vectors = " (AVX-512)" if "avx512f" in info else " (AVX2)" if "avx2" in info else ""
    vectors = " (AVX-512 and AMX)" if "amx_int8" in info else vectors
    count = len(os.sched_getaffinity(0))
    return f"{count} core{'s' * (count > 1)} of {name[1] if name else 'a CPU'}{vectors}"
