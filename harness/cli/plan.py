"""`splitserve plan`: predict each layout's best valid rate, or its latencies at one rate."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from harness.cli import flags
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.files import to_json

if TYPE_CHECKING:
    from harness.plan.advice import Advice

_DEPLOYED_KEYS = (*flags.PLAN_KEYS, *flags.RUN_KEYS, "served_model_name")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_spec_arguments(parser, (*_DEPLOYED_KEYS, "price", "concurrency", "sessions"))
    parser.add_argument(
        "--current", metavar="LAYOUT", help="today's layout, to set beside the best"
    )
    parser.add_argument("--qps", type=float, metavar="N", help="predict latencies at this rate")
    parser.add_argument("--all", action="store_true", help="list the slower layouts too")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results.json, and a report with a winner map"
    )
    flags.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    from harness.mlperf.progress import to_stderr
    from harness.plan.advice import advise, with_current
    from harness.results import PAGE_FILE, results_folder, store_results
    from harness.workload.metrics.traffic import as_served, traffic_of

    spec = flags.given_spec(args)
    current = None if args.current is None else parse_layout(args.current)
    spec = with_current(spec, current) if current else spec
    out = results_folder(args.out, "plan") if args.out else None
    if traffic := traffic_of(spec):
        spec = as_served(spec, traffic)
    advice = advise(spec, traffic, current, qps=args.qps, with_map=bool(out), say=to_stderr)
    if advice.current and advice.current.change_to:
        commands = _commands(args, advice, advice.current.change_to)
        advice = structs.replace(advice, current=structs.replace(advice.current, commands=commands))
    if out:  # before printing, which ends early when a reader such as `head` leaves
        from harness.report import write_report

        store_results(out, advice)
        write_report(advice, out)
    if args.json:
        print(to_json(advice), end="")
    else:
        _print_advice(advice, every_row=args.all)
    if out:
        print(f"Wrote {args.out / PAGE_FILE}", file=sys.stderr)
    return 0


def _commands(args: argparse.Namespace, advice: "Advice", layout: str) -> tuple[str, ...]:
    """One that writes the planned deployment, after one for `serve` if that may be what runs."""
    given = ["--from", str(args.out)] if args.out else _as_flags(args, advice.spec)
    deploy = ["deploy", *given, "--layout", layout, "--target", "compose", "--out", "deployment"]
    may_be_ours = advice.traffic is None or advice.traffic.server == "splitserve"
    commands = [["resplit", "--layout", layout]] * may_be_ours + [deploy]
    return tuple(shlex.join(["splitserve", *command]) for command in commands)


def _as_flags(args: argparse.Namespace, spec: Spec) -> list[str]:
    """The user's spec file, and the planned values that differ from it."""
    from harness.spec_file import read_spec

    base = read_spec(args.spec) if args.spec else Spec()
    words = [str(args.spec)] * bool(args.spec)
    for kind in spec.kinds if spec.gpus else ():
        words += ["--device", f"{kind}:{spec.gpus[kind]}"]
    for key in _DEPLOYED_KEYS:
        value, flag = getattr(spec, key), key.replace("_", "-")
        if value == getattr(base, key) or key in (
            "layouts",
            *("device", "devices") * bool(spec.gpus),
        ):
            continue
        if isinstance(value, bool):
            words.append(f"--{'no-' * (not value)}{flag}")
        elif key == "columns":
            words += [word for column in value for word in ("--column", column)]
        else:
            words += [f"--{flag}", str(value)]
    return words


def _print_advice(advice: "Advice", *, every_row: bool) -> None:
    from harness.cli.tables import number, print_page, print_results

    name = f"metrics {advice.traffic.source}" if advice.traffic else advice.spec.workload
    spec = structs.replace(advice.spec, workload=name)
    if (current := advice.current) is None:
        print_results(structs.replace(advice, spec=spec), every_row=every_row)
        return
    verdict = advice.verdict.removesuffix(f" {current.verdict}")
    print_results(structs.replace(advice, spec=spec, verdict=verdict), every_row=every_row)
    sides, tail = current.sides, f"p{advice.bounds.percentile:g}"
    points = [side.at_observed_rate for side in sides]
    columns = {
        "": ["today", "best"][: len(sides)],
        "layout": [side.layout for side in sides],
        "sessions": [f"{side.sessions:,}" if side.sessions else "" for side in sides],
        "tokens/s": [number(side.tokens_per_s) for side in sides],
        "queries/s": [number(side.qps) for side in sides],
        "load": [
            f"{p.qps / s.qps:.0%}" if p and s.qps else ""
            for p, s in zip(points, sides, strict=True)
        ],
        f"TTFT {tail}": [number(p.ttft_at_percentile_ms) if p else "" for p in points],
        f"TPOT {tail}": [number(p.tpot_at_percentile_ms) if p else "" for p in points],
        "limited by": [side.limited_by for side in sides],
    }
    at = next(filter(None, points), None)
    key = f"Load and latencies, in ms, are at the measured {at.qps:.3g} queries/s." if at else ""
    print()
    print_page("Predicted: the most load within the bounds", columns, key, [current.verdict], ())
    labels = ("Under `splitserve serve`, while it runs:", "To write the deployment as planned:")
    for label, command in zip(labels[2 - len(current.commands) :], current.commands, strict=True):
        print(f"{label}\n  {command}")
