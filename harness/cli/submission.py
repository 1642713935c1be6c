"""`splitserve submission`: lay results out as MLPerf requires."""

import argparse
from pathlib import Path

from harness.cli.flags import add_json_argument
from harness.mlperf.pairing import pair_runs
from harness.mlperf.submission import Names, write_submission
from splitserve.errors import BadInput
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="for each scenario, the --out of a sweep or bench, and that of an accuracy run",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the tree's root")
    parser.add_argument("--submitter", required=True, metavar="NAME", help="your organisation")
    parser.add_argument("--system", required=True, metavar="NAME", help="the machine's name")
    parser.add_argument(
        "--division", choices=("closed", "open"), default="closed", help="default: closed"
    )
    parser.add_argument(
        "--benchmark",
        choices=("llama2-70b-99.9", "llama2-70b-99", "llama3.1-8b"),
        help="the benchmark's folder (default: the preset's, or else llama2-70b-99.9)",
    )
    parser.add_argument(
        "--describe",
        action="append",
        default=[],
        metavar="FIELD=TEXT",
        help="set a field of the system description, such as cooling=air (repeatable)",
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    described = {}
    for assignment in args.describe:
        field, _, text = assignment.partition("=")
        if not text.strip():
            raise BadInput(f"--describe {assignment}: write it as field=text")
        described[field.strip()] = text.strip()
    names = Names(
        submitter=args.submitter,
        system=args.system,
        division=args.division,
        benchmark=args.benchmark,
    )
    written = write_submission(pair_runs(args.folders), names, described, args.out)
    if args.json:
        print(to_json(written), end="")
    else:
        print(f"Wrote {written.benchmark} ({', '.join(written.scenarios)}) under {written.folder}")
        print("".join(f"Warning: {warning}\n" for warning in written.warnings), end="")
    return 0
