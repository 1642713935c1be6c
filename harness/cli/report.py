"""`splitserve report`: write the page and CSV files of a stored plan or sweep."""

import argparse
from pathlib import Path

from harness.cli.flags import add_json_argument
from harness.report import write_report
from harness.results import RESULTS_FILE, read_results
from splitserve.errors import BadInput
from splitserve.files import FORMAT, to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "results",
        nargs="?",
        type=Path,
        help="the --out folder of a plan or sweep, or what its --json printed",
    )
    source.add_argument(
        "--from", dest="source", type=Path, metavar="DIR", help="the same, as `deploy` takes it"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where to write (default: beside the results)"
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    source: Path = args.results or args.source or args.out or Path()
    if source.is_dir() and not (source / RESULTS_FILE).exists():
        raise BadInput(
            f"{source.resolve()} has no {RESULTS_FILE}: "
            "name the --out folder of `splitserve plan` or `splitserve sweep`"
        )
    if args.out and args.out.suffix == ".html" and not args.out.is_dir():
        raise BadInput(f"--out {args.out}: name a folder, for the page and its CSV files")
    results = read_results(source)
    page = write_report(results, args.out or (source if source.is_dir() else source.parent))
    if args.json:
        print(to_json({"format": FORMAT, "basis": results.basis, "report": str(page)}), end="")
    else:
        print(f"{results.verdict} ({results.basis})\nWrote {page}, and CSV files beside it.")
    return 0
