"""`splitserve bench`: LoadGen against any OpenAI-compatible endpoint."""

import argparse
import math
from pathlib import Path

from msgspec import structs

from harness.cli.flags import (
    BOUND_KEYS,
    MODEL_KEYS,
    RUN_KEYS,
    WORKLOAD_KEYS,
    add_json_argument,
    add_spec_arguments,
    spec_from,
)
from harness.mlperf.api_key import KEY_VARIABLES
from harness.mlperf.external import connect_external
from harness.mlperf.logs import Summary, read_summary
from harness.mlperf.progress import to_stderr
from harness.mlperf.records import Performance
from harness.mlperf.trial import DEFAULT_MAX_STREAMS, TrialOptions
from harness.mlperf.user_conf import with_user_conf
from harness.sweep.bench import bench
from harness.sweep.budget import parse_budget
from harness.workload.load import load_workload
from splitserve.errors import BadInput
from splitserve.files import FORMAT, to_json


def positive(text: str) -> float:
    if not (math.isfinite(number := float(text)) and 1e-6 <= number <= 1e9):
        raise argparse.ArgumentTypeError(f"{text} is not a number from 0.000001 to 1,000,000,000")
    return number


def add_endpoint_arguments(parser: argparse.ArgumentParser, max_streams: int | None) -> None:
    parser.epilog = f"An API key is read from {' or '.join(KEY_VARIABLES)}."
    parser.add_argument("--served-model", metavar="NAME", help="the endpoint's name for the model")
    parser.add_argument(
        "--max-streams",
        type=positive,
        default=max_streams,
        metavar="N",
        help="most requests open at once, where latency is not judged",
    )
    parser.add_argument(
        "--stall-s", type=positive, metavar="N", help="silence after which a request has failed"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--url", help="the endpoint, such as http://127.0.0.1:8000")
    source.add_argument("--log", type=Path, help="run nothing: read a summary or detail log")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the logs go")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument(
        "--qps", type=positive, metavar="N", help="one run at this rate; without it, a search"
    )
    rate.add_argument("--start-qps", type=positive, metavar="N", help="the search's first rate")
    parser.add_argument(
        "--user-conf", type=Path, metavar="FILE", help="take the rate, length and bounds from it"
    )
    add_endpoint_arguments(parser, DEFAULT_MAX_STREAMS)
    keys = (*MODEL_KEYS, *WORKLOAD_KEYS, *BOUND_KEYS, *RUN_KEYS)
    add_spec_arguments(parser, (*keys, "budget", "precision", "max_seq_len", "backend"))
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.log:
        return _show_log(read_summary(args.log), args.json)
    if args.out is None:
        raise BadInput("give a folder for the logs with --out")
    spec, qps = spec_from(args), args.qps
    parse_budget(spec.budget)
    endpoint, spec = connect_external(args.url, spec, args.served_model, None, to_stderr)
    if args.user_conf:
        spec, conf_qps = with_user_conf(spec, args.user_conf)
        qps = qps or (None if args.start_qps else conf_qps)
    workload = load_workload(spec)
    for note in workload.notes:
        to_stderr(note)
    options = TrialOptions(
        max_streams=math.ceil(args.max_streams),
        stall_s=args.stall_s,
        waits_when_busy=spec.scenario == "offline",
    )
    result = bench(
        endpoint,
        spec,
        workload,
        args.out,
        qps=qps,
        start_qps=args.start_qps,
        options=options,
        say=to_stderr,
    )
    print(to_json(result) if args.json else _in_words(result, args.out), end="")
    if not result.valid:
        to_stderr(f"splitserve: no valid result: {result.reason}")
    return 0 if result.valid else 2 if result.outcome == "refused" else 1


def _in_words(result: Performance, folder: Path) -> str:
    is_broken = result.outcome in ("failed", "refused")
    word = "VALID" if result.valid else "FAILED" if is_broken else "INVALID"
    lines = [f"{word} ({result.basis}, {result.spec.scenario}): {result.reason}"]
    if not is_broken:
        lines.append(_rates(result.tokens_per_s, result.qps))
        lines += _latency("TTFT", result.ttft_mean_ms, result.ttft_p99_ms)
        lines += _latency("TPOT", result.tpot_mean_ms, result.tpot_p99_ms)
    return "\n".join([*lines, *result.notes, f"Logs: {folder / result.logs}", ""])


def _show_log(summary: Summary, as_json: bool) -> int:
    if as_json:
        print(to_json({"format": FORMAT, "basis": "measured"} | structs.asdict(summary)), end="")
    else:
        unmet = f": it does not meet {', '.join(summary.unmet)}" if summary.unmet else ""
        lines = [f"{'VALID' if summary.valid else 'INVALID'} (measured, {summary.scenario}){unmet}"]
        lines.append(_rates(summary.tokens_per_s, summary.completed_qps))
        for name, latencies in (("TTFT", summary.ttft), ("TPOT", summary.tpot)):
            lines += _latency(name, latencies.mean_ms, latencies.p99_ms) if latencies else []
        if summary.num_errors:
            lines.append(f"LoadGen logged {summary.num_errors:,} errors, which its word ignores.")
        print("\n".join(lines))
    return 0


def _rates(tokens_per_s: float, qps: float) -> str:
    return f"  {tokens_per_s:,.1f} tokens/s at {qps:,.2f} queries/s"


def _latency(name: str, mean_ms: float | None, p99_ms: float | None) -> list[str]:
    return [] if mean_ms is None else [f"  {name} mean {mean_ms:,.1f} ms, p99 {p99_ms:,.1f} ms"]
