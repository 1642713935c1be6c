"""`splitserve resplit`: change a running deployment's layout."""

import argparse
import sys

from deploy.supervisor.control import ask_supervisor
from harness.cli.flags import add_json_argument, add_state_dir_argument
from harness.cli.status import show
from splitserve.config.layout import parse_layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layout", required=True, help="the new layout, such as 2P+6D")
    add_state_dir_argument(parser)
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    layout = parse_layout(args.layout)
    before = ask_supervisor(args.state_dir).layout
    print(f"changing {before} to {layout}, one worker at a time", file=sys.stderr)
    status = ask_supervisor(args.state_dir, str(layout))
    for note in status.notes:
        print(f"note: {note}", file=sys.stderr)
    show(status, as_json=args.json)
    return 0
