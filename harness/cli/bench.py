"""`splitserve bench`: measure any OpenAI-compatible endpoint."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from msgspec import structs
from rich.console import Console
from rich.table import Column, Table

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
from harness.mlperf.listing import ROUTE_PATHS
from harness.mlperf.logs import Summary, read_summary
from harness.mlperf.progress import to_stderr
from harness.mlperf.records import Performance
from harness.mlperf.rules import check_closed_loop, check_sessions
from harness.mlperf.trial import DEFAULT_MAX_STREAMS, TrialOptions
from harness.mlperf.user_conf import with_user_conf
from harness.mlperf.verdict import load_in_words
from harness.report import BENCH_PAGE_FILE
from harness.report.bench_page import trial_table
from harness.sweep.bench import BenchFolder, Loads, bench
from harness.sweep.budget import parse_budget
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import FORMAT, to_json


def positive(text: str) -> float:
    if not (math.isfinite(number := float(text)) and 1e-6 <= number <= 1e9):
        raise argparse.ArgumentTypeError(f"{text} is not a number from 0.000001 to 1,000,000,000")
    return number


def _whole(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _list_of(convert: Callable[[str], float]) -> Callable[[str], list[float]]:
    def numbers(text: str) -> list[float]:
        return [convert(part) for part in text.split(",")]

    return numbers


def add_endpoint_arguments(parser: argparse.ArgumentParser, max_streams: int | None) -> None:
    parser.epilog = f"An API key is read from {' or '.join(KEY_VARIABLES)}."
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
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--qps",
        type=_list_of(positive),
        action="extend",
        metavar="N[,N...]",
        help="one run at each rate; with no load given, a search",
    )
    load.add_argument(
        "--concurrency",
        type=_list_of(_whole),
        action="extend",
        metavar="N[,N...]",
        help="one closed-loop run with each number of requests in flight",
    )
    load.add_argument(
        "--sessions",
        type=_list_of(_whole),
        action="extend",
        metavar="N[,N...]",
        help="one run with each number of sessions open",
    )
    load.add_argument("--start-qps", type=positive, metavar="N", help="the search's first rate")
    parser.add_argument(
        "--route",
        choices=tuple(ROUTE_PATHS),
        help="the route to call (default: the URL's, or completions; the other if that is absent)",
    )
    parser.add_argument(
        "--user-conf", type=Path, metavar="FILE", help="take the rate, length and bounds from it"
    )
    add_endpoint_arguments(parser, DEFAULT_MAX_STREAMS)
    keys: tuple[str, ...] = (*MODEL_KEYS, *WORKLOAD_KEYS, *BOUND_KEYS, *RUN_KEYS)
    keys += ("budget", "precision", "max_seq_len", "backend", "served_model_name")
    add_spec_arguments(parser, [key for key in keys if key != "concurrency"])
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.log:
        return _show_log(read_summary(args.log), args.json)
    if args.out is None:
        raise BadInput("give a folder for the logs with --out")
    out, spec = BenchFolder(args.out, args.user_conf), spec_from(args)
    parse_budget(spec.budget)
    loads = _loads(args, spec)
    spec = structs.replace(spec, concurrency=None, sessions=None)
    for count in loads.concurrencies:
        check_closed_loop(structs.replace(spec, concurrency=count))
    for count in loads.sessions:
        check_closed_loop(structs.replace(spec, sessions=count))
    endpoint, spec = connect_external(args.url, spec, args.route, to_stderr)
    if args.user_conf:
        spec, conf_qps = with_user_conf(spec, args.user_conf)
        if conf_qps and loads == Loads():
            loads = Loads(rates=[conf_qps])
    workload = load_workload(spec)
    check_sessions(structs.replace(spec, sessions=max(loads.sessions, default=None)), workload)
    for note in workload.notes:
        to_stderr(note)
    options = TrialOptions(
        max_streams=math.ceil(args.max_streams),
        stall_s=args.stall_s,
        waits_when_busy=spec.scenario == "offline",
    )
    result = bench(endpoint, spec, workload, out, loads, options, to_stderr)
    if args.json:
        print(to_json(result), end="")
    else:
        _print_result(result, args.out)
    if result.passed:
        return 0
    to_stderr(f"splitserve: no valid result: {result.reason}")
    return 2 if result.outcome == "refused" else 1


def _loads(args: argparse.Namespace, spec: Spec) -> Loads:
    """The flags' load; else the spec file's."""
    loads = Loads(
        rates=args.qps or (),
        concurrencies=args.concurrency or (),
        sessions=args.sessions or (),
        start_qps=args.start_qps,
    )
    if loads != Loads():
        return loads
    check_closed_loop(spec)
    if spec.concurrency:
        return Loads(concurrencies=[spec.concurrency])
    return Loads(sessions=[spec.sessions] if spec.sessions else ())


def _print_result(result: Performance, folder: Path) -> None:
    word = "VALID" if result.valid else "INVALID" if result.has_figures else "FAILED"
    word = "DONE" if result.passed and not result.valid else word
    is_closed_loop = result.concurrency or result.sessions
    load = load_in_words(result.qps, result).removeprefix("with ")
    scenario = load if is_closed_loop else result.spec.scenario
    lines = [f"{word} ({result.basis}, {scenario}): {result.reason}"]
    if result.has_figures:
        lines.append(_rates(result.tokens_per_s, result.qps))
        lines += _latency("TTFT", result.ttft_mean_ms, result.ttft_p99_ms)
        lines += _latency("TPOT", result.tpot_mean_ms, result.tpot_p99_ms)
    if result.cache_hit_rate:
        lines.append(f"  {result.cache_hit_rate:.1%} of the prompts' tokens were cached")
    print("\n".join(lines), end="\n\n")
    header, *rows = trial_table(result.trials)
    table = Table(*(Column(title, justify="right") for title in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Figures are never cut or wrapped: on a narrow terminal the lines run over.
    Console(width=1000, markup=False, highlight=False).print(table)
    where = f"Logs: {folder / result.logs}. Table and curves: {folder / BENCH_PAGE_FILE}"
    print("\n".join(["", *result.notes, where]))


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
