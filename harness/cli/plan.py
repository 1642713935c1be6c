"""`splitserve plan`: predict each layout's best valid rate, or its latencies at one rate."""

import argparse
import sys
from pathlib import Path

from harness.cli.flags import PLAN_KEYS, RUN_KEYS, add_json_argument, add_spec_arguments, spec_from
from splitserve.errors import BadInput
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser, (*PLAN_KEYS, *RUN_KEYS, "price", "concurrency"))
    parser.add_argument("--qps", type=float, metavar="N", help="predict latencies at this rate")
    parser.add_argument("--all", action="store_true", help="list the slower layouts too")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results.json, and a report with a winner map"
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    from harness.cli.tables import print_results
    from harness.mlperf.progress import to_stderr
    from harness.plan.api import plan
    from harness.results import write_results
    from harness.workload.load import load_workload

    spec = spec_from(args)
    if args.out:
        check_folder(args.out)
    results = plan(
        spec, load_workload(spec), qps=args.qps, with_map=args.out is not None, say=to_stderr
    )
    report = None
    if args.out:  # before printing, which ends early when a reader such as `head` leaves
        from harness.report import write_report

        write_results(args.out, results)
        report = write_report(results, args.out)
    if args.json:
        print(to_json(results), end="")
    else:
        print_results(results, every_row=args.all)
    if report:
        print(f"Wrote {report}", file=sys.stderr)
    return 0


def check_folder(folder: Path) -> None:
    """A plan takes seconds to make again; a sweep's results, which have the same name, do not."""
    from harness.results import RESULTS_FILE, stored_basis

    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--out {folder} is a file: give a folder")
    if (folder / RESULTS_FILE).exists() and (basis := stored_basis(folder)) != "predicted":
        raise BadInput(f"--out {folder} holds {basis} results: give the plan another folder")
