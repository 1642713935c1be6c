"""`splitserve doctor`: check this machine against a spec."""

import argparse
import textwrap

from deploy.backends import backend_of
from harness.cli.flags import (
    LAYOUT_KEYS,
    MODEL_KEYS,
    add_json_argument,
    add_spec_arguments,
    spec_from,
)
from harness.doctor import examine_machine
from splitserve.config.layout import parse_layout
from splitserve.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    machine = (*MODEL_KEYS, "device", "devices", *LAYOUT_KEYS, "worker_python", "engine")
    add_spec_arguments(parser, (*machine, "etcd", "nats", "advertise"))
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    spec = spec_from(args)
    backend_of(spec).check_spec(spec)
    for layout in spec.layouts:
        backend_of(spec).check_layout(spec, parse_layout(layout))
    findings = examine_machine(spec)
    if args.json:
        print(to_json(findings), end="")
    else:
        for check in findings.checks:
            _print(f"{check.state:8} {check.name:14} ", check.detail)
            if check.remedy:
                _print(f"{'':8} {'remedy':14} ", check.remedy)
    return 0 if findings.ok else 1


def _print(label: str, text: str) -> None:
    lines = textwrap.wrap(text, 100 - len(label), break_long_words=False, break_on_hyphens=False)
    print(label + ("\n" + " " * len(label)).join(lines))
