"""`splitserve status`: a running deployment's workers, load and KV blocks."""

import argparse
import contextlib
import time

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from deploy.supervisor.control import ask_supervisor
from harness.cli.flags import add_json_argument, add_state_dir_argument
from harness.cli.traffic_lines import traffic_lines
from harness.endpoint_status import EndpointStatus, ask_endpoint
from splitserve.config.deployment import WorkerGroup
from splitserve.files import to_json
from splitserve.runtime.messages import DeploymentStatus, RouterStatus, StageTimes, WorkerStatus

Status = DeploymentStatus | EndpointStatus

_REFRESH_S = 1.0
_COLUMNS = (
    "state",
    "pid",
    "devices",
    "requests",
    "queued",
    "KV used",
    "cached",
    "leases",
    "KV in",
    "restarts",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_state_dir_argument(parser)
    parser.add_argument(
        "--url", help="ask this endpoint instead, however it was deployed: http://127.0.0.1:8000"
    )
    parser.add_argument(
        "--watch", action="store_true", help="refresh every second; with --json, a line each time"
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    def ask() -> Status:
        return ask_supervisor(args.state_dir) if args.url is None else ask_endpoint(args.url)

    if not args.watch:
        show(ask(), as_json=args.json)
        return 0
    console = _console()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        redraws = console.is_terminal and not args.json
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if redraws else None
        while True:
            status = ask()
            if live:
                live.update(_view(status), refresh=True)
            elif args.json:
                print(msgspec.json.encode(status).decode(), flush=True)
            else:
                console.print(_view(status), "")
            time.sleep(_REFRESH_S)
    return 0


def show(status: Status, *, as_json: bool) -> None:
    if as_json:
        print(to_json(status), end="")
    else:
        _console().print(_view(status))


def _console() -> Console:
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 110)
    return console


def _view(status: Status) -> Group:
    where = f" at {status.url}/v1" if status.url else ""
    state = "ready" if status.ready else "not ready"
    if status.traffic and status.traffic.missed:
        fault = "missing its bounds" if status.traffic.bounds else "leaving requests unanswered"
        state += f", {'but' if status.ready else 'and'} {fault}"
    traffic = ["", *traffic_lines(status.traffic)] if status.traffic else []
    table = Table("process", box=None, pad_edge=False)
    for column in _COLUMNS:
        table.add_column(column, justify="left" if column == "state" else "right", no_wrap=True)
    for worker in status.workers:
        table.add_row(worker.name, *_cells(worker))
    if isinstance(status, EndpointStatus):
        lines = _router_lines(status.router) if status.router else []
        title = f"{status.model or 'no model'}{where}: {state}"
        return Group(Text(title), table, *map(Text, lines + traffic))
    copies = f"{status.replicas} x " if status.replicas > 1 else ""
    title = f"{copies}{status.layout} of {status.model} ({status.backend}){where}: {state}"
    for process in status.processes:
        blanks = [""] * (len(_COLUMNS) - 3)
        table.add_row(
            process.name, process.state, _or_dash(process.pid), *blanks, str(process.restarts)
        )
    lines = [_settings_line(group) for group in status.groups]
    lines += _router_lines(status.router, status.basis) if status.router else []
    return Group(Text(title), table, *map(Text, lines + traffic))


def _cells(worker: WorkerStatus) -> list[str]:
    total, free, received = worker.blocks_total, worker.blocks_free, worker.kv_bytes_received
    return [
        worker.state,
        _or_dash(worker.pid),
        _listed(worker.devices),
        _or_dash(worker.in_flight),
        _or_dash(worker.queued),
        "-" if total is None or free is None else f"{total - free}/{total}",
        _or_dash(worker.blocks_cached),
        _or_dash(worker.leases),
        "-" if received is None else f"{received / 1e6:,.1f} MB",
        str(worker.restarts) if worker.devices else "-",  # only a supervisor knows either
    ]


def _settings_line(group: WorkerGroup) -> str:
    engine = group.engine
    limits = f"up to {engine.max_batch_size:,} requests and {engine.max_num_tokens:,} tokens"
    if engine.engine_chooses_limits:
        limits = "the engine's own size"
    line = f"{group.pool}: batches of {limits}"
    if engine.prefix_caching:
        line += ", prefix caching"
    if group.admission and group.admission.qps:
        line += f"; set up for {group.admission.qps:.3g} requests/s a replica"
    return line


def _router_lines(router: RouterStatus, basis: str = "") -> list[str]:
    refusals = ", ".join(f"{count} {reason}" for reason, count in router.refusals.items())
    lines = [
        f"requests: {router.in_flight} in flight, {router.completed} completed, "
        f"{router.migrations} moved; refused: {refusals or 'none'}"
    ]
    if (totals := router.stages) and totals.num_requests:
        means = (
            f"{name.removesuffix('_ms')} {getattr(totals, name) / totals.num_requests:,.0f} ms"
            for name in StageTimes.__struct_fields__
        )
        lines.append(f"mean time ({basis}): {', '.join(means)}")
    return [*lines, *router.refused_workers, *(f"warning: {line}" for line in router.warnings)]


def _listed(devices: tuple[str, ...]) -> str:
    return ",".join(devices) if len(devices) <= 4 else f"{devices[0]},... ({len(devices)})"


def _or_dash(value: int | None) -> str:
    return "-" if value is None else str(value)
