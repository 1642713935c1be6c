"""`splitserve serve`: run a deployment until SIGINT or SIGTERM."""

import argparse
import contextlib
import functools
import signal
import sys
import time
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from deploy.backends import backend_of
from deploy.launch import Replan, Running, check_machine, launched
from deploy.processes import PARTS
from harness.cli.flags import (
    DEPLOYMENT_KEYS,
    NETWORK_KEYS,
    add_autoscale_arguments,
    add_json_argument,
    add_spec_arguments,
    add_state_dir_argument,
    refuse_autoscale_arguments,
    spec_from,
)
from harness.cli.links import over_network
from harness.gpus import device_count
from harness.resolve import localize, replan, resolve_as_planned
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json

if TYPE_CHECKING:
    from harness.autoscale.capacity import Capacity

_WARNINGS_EVERY_S = 10


class _Prepared(NamedTuple):
    deployment: Deployment
    notes: list[str]
    capacity: "Capacity | None" = None  # for the autoscaler
    in_layout: Replan | None = None  # for `resplit`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser, DEPLOYMENT_KEYS + NETWORK_KEYS)
    add_state_dir_argument(parser)
    parser.add_argument(
        "--only",
        action="append",
        choices=PARTS,
        help="run just this part of the layout here; other machines run the rest (repeatable)",
    )
    add_autoscale_arguments(
        parser, "--autoscale", action="store_true", help="add and drain workers as traffic changes"
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    # A shell starts background jobs with SIGINT ignored, and a closed terminal sends SIGHUP.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    spec, parts = spec_from(args), tuple(args.only or PARTS)
    prepare = _autoscaled if args.autoscale else _fixed
    deployment, notes, capacity, in_layout = prepare(args, spec)
    layout = deployment.layout
    check_machine(deployment, parts)
    if parts != ("router",):
        notes += backend_of(spec).open_ports(layout)
    for note in notes:
        _say(f"note: {note}")
    deployment = localize(deployment, with_weights=parts != ("router",))
    _say(f"starting {layout} of {spec.model} ({deployment.backend}); logs: {args.state_dir}/logs")
    with launched(deployment, args.state_dir, _say, parts=parts, replan=in_layout) as running:
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            if capacity:
                from harness.autoscale.supervised import autoscaled

                stack.enter_context(autoscaled(running, deployment, capacity, _say_decision))
            for line in () if spec.advertise else running.open_ports():
                _say(f"note: beyond loopback and with no key, {line}")
            _say(
                f"serving {layout} at {running.url}/v1" if running.url else "the workers are ready"
            )
            if args.json:
                print(to_json(running.status()), end="", flush=True)
            _pass_on_warnings(running)
        with contextlib.suppress(KeyboardInterrupt):
            _say("finishing the requests under way; interrupt again to stop at once")
            running.drain()
    return 0


def _fixed(args: argparse.Namespace, spec: Spec) -> _Prepared:
    refuse_autoscale_arguments(args, "--autoscale")
    layout, parts = _layout_of(spec), tuple(args.only or PARTS)
    if args.only and not spec.etcd:
        raise BadInput("--only is for several machines, which find one another through --etcd")
    if parts == ("prefill",) and layout.prefill is None:
        raise BadInput(f"--only prefill: layout {layout} has no prefill workers")
    workload = None
    if spec.workload:
        from harness.workload.load import load_workload

        workload = load_workload(spec)
    notes: list[str] = []
    if spec.advertise and not spec.link:
        spec = over_network(spec, layout, notes)
    deployment, plan_notes = resolve_as_planned(spec, layout, workload, parts)
    # The workload stays in memory for a resplit: its file may be gone or changed by then.
    in_layout = functools.partial(replan, spec, workload=workload)
    return _Prepared(deployment, notes + plan_notes, in_layout=in_layout)


def _autoscaled(args: argparse.Namespace, spec: Spec) -> _Prepared:
    from harness.autoscale.deployments import resolve_autoscaled
    from harness.autoscale.supervised import most_devices
    from harness.autoscale.workers import Limits

    if args.only or spec.etcd or spec.replicas > 1:
        raise BadInput(
            "--autoscale runs one fleet on this machine: leave out --only, --etcd and replicas, "
            "or use `deploy --target kubernetes`"
        )
    limits = Limits(args.min_devices, most_devices(spec), args.start_s)
    layout = _layout_of(spec) if spec.layouts else None
    deployment, capacity, notes = resolve_autoscaled(spec, layout, limits, may_add_pool=True)
    return _Prepared(deployment, notes, capacity)


def _say_decision(line: str) -> None:
    _say(f"{time.strftime('%F %T')} autoscale: {line}")


def _pass_on_warnings(running: Running) -> NoReturn:
    """The router's, each time that it begins to have some."""
    had_warnings = False
    while True:
        for _ in range(_WARNINGS_EVERY_S * 5):
            time.sleep(0.2)  # a signal that another thread received waits for this one to wake
        router = running.status().router
        if router and not had_warnings:
            for warning in router.warnings:
                _say(f"warning: {warning}")
        had_warnings = bool(router.warnings) if router else had_warnings


def _layout_of(spec: Spec) -> Layout:
    if len(spec.layouts) > 1:
        raise BadInput(
            f"serve runs one layout: choose among {', '.join(spec.layouts)} with --layout"
        )
    if spec.layouts:
        return parse_layout(spec.layouts[0])
    return parse_layout("1P+1D" if device_count(spec) > 1 else "1A")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # serving outlives its terminal
        print(line, file=sys.stderr, flush=True)
