"""`splitserve serve`: run a deployment until SIGINT or SIGTERM."""

import argparse
import contextlib
import functools
import signal
import sys
import time

from deploy.launch import launched
from deploy.processes import PARTS
from harness.cli.flags import (
    DEPLOYMENT_KEYS,
    NETWORK_KEYS,
    add_json_argument,
    add_spec_arguments,
    add_state_dir_argument,
    spec_from,
)
from harness.plan.api import device_count
from harness.resolve import localize, replan, resolve
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser, DEPLOYMENT_KEYS + NETWORK_KEYS)
    add_state_dir_argument(parser)
    parser.add_argument(
        "--only",
        action="append",
        choices=PARTS,
        help="run just this part of the layout here; other machines run the rest (repeatable)",
    )
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    # A shell starts background jobs with SIGINT ignored, and a closed terminal sends SIGHUP.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    spec = spec_from(args)
    layout, parts = _layout_of(spec), tuple(args.only or PARTS)
    if args.only and not spec.etcd:
        raise BadInput("--only is for several machines, which find one another through --etcd")
    if parts == ("prefill",) and layout.prefill is None:
        raise BadInput(f"--only prefill: layout {layout} has no prefill workers")
    workload = None
    if spec.workload:
        from harness.workload.load import load_workload

        workload = load_workload(spec)
    deployment = resolve(spec, layout, workload, parts=parts)
    deployment = localize(deployment, with_weights=parts != ("router",))
    _say(f"starting {layout} of {spec.model} ({deployment.backend}); logs: {args.state_dir}/logs")
    with launched(
        deployment, args.state_dir, _say, parts=parts, replan=functools.partial(replan, spec)
    ) as running:
        with contextlib.suppress(KeyboardInterrupt):
            _say(
                f"serving {layout} at {running.url}/v1" if running.url else "the workers are ready"
            )
            if args.json:
                print(to_json(running.status()), end="", flush=True)
            while True:
                time.sleep(0.2)
        with contextlib.suppress(KeyboardInterrupt):
            _say("finishing the requests under way; interrupt again to stop at once")
            running.drain()
    return 0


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
