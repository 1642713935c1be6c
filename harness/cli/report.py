"""`splitserve report`: write the page and CSV files of a stored plan, sizing or sweep."""

import argparse
from pathlib import Path

from harness.cli.flags import add_json_argument
from harness.report import write_report
from harness.results import (
    PAGE_FILE,
    REPORT_FILES,
    RESULTS_FILE,
    Results,
    command_of,
    read_results,
    read_sizing,
)
from splitserve.errors import BadInput
from splitserve.files import FORMAT, to_json
from splitserve.output_folder import OutputFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="?",
        type=Path,
        help="the --out folder of a plan, sizing or sweep, or what its --json printed",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where to write (default: beside the results)"
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    source: Path = args.results or args.out or Path()
    if source.is_dir() and not (source / RESULTS_FILE).exists():
        raise BadInput(
            f"{source.resolve()} has no {RESULTS_FILE}: "
            "name the --out folder of `splitserve plan`, `size` or `sweep`"
        )
    if args.out and args.out.suffix == ".html" and not args.out.is_dir():
        raise BadInput(f"--out {args.out}: name a folder, for the page and its CSV files")
    results = read_results(source)
    folder: Path = args.out or (source if source.is_dir() else source.parent)
    sizing = read_sizing(source)
    write_report(results, _report_folder(folder, results), sizing)
    page = folder / PAGE_FILE
    if args.json:
        print(to_json({"format": FORMAT, "basis": results.basis, "report": str(page)}), end="")
    else:
        print(f"{(sizing or results).verdict} ({results.basis})")
        print(f"Wrote {page}, and CSV files beside it.")
    return 0


def _report_folder(folder: Path, results: Results) -> OutputFolder:
    """A report beside a command's results must be of them, and counts as that command's."""
    try:
        command = command_of(folder / RESULTS_FILE)
    except BadInput:
        command = "report"
    else:
        if read_results(folder) != results:
            raise BadInput(
                f"{folder} holds other results, of `splitserve {command}`: give another --out"
            )
    out = OutputFolder(folder, command)
    out.check(REPORT_FILES, adopt=out.predates_record(RESULTS_FILE, command_of))
    return out
