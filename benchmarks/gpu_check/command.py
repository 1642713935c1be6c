"""What `gpu_check` and `gpu_sweep` share: their flags, their exit, and their report's heading."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from splitserve.errors import SplitserveError


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    default = Path("results", f"{name.replace('_', '-')}.json")
    parser.add_argument("--out", type=Path, default=default, metavar="FILE")
    parser.add_argument(
        "--show",
        type=Path,
        metavar="FILE",
        help="run nothing, and print this file beside the planner's predictions",
    )
    return parser


def exit_code_of(main: Callable[[], int]) -> int:
    try:
        return main()
    except SplitserveError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


def heading(gpu: str | None, versions: dict[str, str]) -> str:
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{gpu or 'No GPU'}; {listed}"
