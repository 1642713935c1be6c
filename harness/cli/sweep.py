"""`splitserve sweep`: measure layouts under LoadGen, and name the best."""

import argparse
from pathlib import Path

from harness.cli.flags import (
    DEPLOYMENT_KEYS,
    RUN_KEYS,
    add_json_argument,
    add_spec_arguments,
    spec_from,
)
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="holds the logs, results and report; running again resumes",
    )
    parser.add_argument(
        "--fresh", action="store_true", help="set the folder's earlier trials aside, and start anew"
    )
    add_spec_arguments(
        parser,
        (*DEPLOYMENT_KEYS, *RUN_KEYS, "concurrency", "sessions", "budget", "precision", "price"),
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    from harness.cli.tables import print_results
    from harness.mlperf.progress import to_stderr
    from harness.sweep.run import sweep

    results = sweep(spec_from(args), args.out, fresh=args.fresh)
    if args.json:
        print(to_json(results), end="")
    else:
        print_results(results)
    to_stderr(f"The logs, results.json and report.html are in {args.out}.")
    return 0 if results.best else 1
