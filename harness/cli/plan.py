"""`splitserve plan`: predict each layout's best valid rate, or its latencies at one rate."""

import argparse
import sys
from pathlib import Path

from harness.cli.flags import PLAN_KEYS, RUN_KEYS, add_json_argument, add_spec_arguments, spec_from
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser, (*PLAN_KEYS, *RUN_KEYS, "price", "concurrency", "sessions"))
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
    from harness.results import PAGE_FILE, results_folder, store_results
    from harness.workload.load import load_workload

    spec = spec_from(args)
    out = results_folder(args.out, "plan") if args.out else None
    results = plan(
        spec, load_workload(spec), qps=args.qps, with_map=args.out is not None, say=to_stderr
    )
    if out:  # before printing, which ends early when a reader such as `head` leaves
        from harness.report import write_report

        store_results(out, results)
        write_report(results, out)
    if args.json:
        print(to_json(results), end="")
    else:
        print_results(results, every_row=args.all)
    if out:
        print(f"Wrote {args.out / PAGE_FILE}", file=sys.stderr)
    return 0
