"""The entry point. A command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import os
import signal
import sys
from importlib.metadata import version

from splitserve.errors import SplitserveError
from splitserve.host import require_linux

COMMANDS = {
    "plan": "predict each layout's best valid rate, with no GPU",
    "size": "find the cheapest fleet for a rate, among offers of GPUs",
    "sweep": "measure layouts under MLPerf LoadGen, and name the best",
    "report": "write a plan or sweep as one HTML page, and as CSV",
    "deploy": "write a shell launcher, a Compose file or a Kubernetes resource",
    "serve": "run an OpenAI-compatible endpoint until SIGINT or SIGTERM",
    "status": "show a running deployment's workers, load and KV blocks",
    "resplit": "change a running deployment's layout",
    "bench": "run LoadGen against any OpenAI-compatible endpoint",
    "accuracy": "score answers as MLPerf does, and run TEST06",
    "submission": "lay results out as MLPerf requires",
    "calibrate": "fit the planner to your own measurements",
    "doctor": "check this machine, and say how to mend each fault",
}
# These start, ask or describe a deployment on this machine.
_ON_LINUX = ("sweep", "serve", "status", "resplit", "submission", "doctor")


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="splitserve",
        description="Find, measure and serve the best split of prefill and decode.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("splitserve"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"harness.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    # SIGTERM unwinds like Ctrl-C, so that whatever a command started is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        if args.command in _ON_LINUX:
            instead = "run it there. Here you can plan, size, report, bench and deploy"
            require_linux(f"`splitserve {args.command}`", instead)
        exit_code: int = args.run(args)
        sys.stdout.flush()
    except SplitserveError as error:
        print(f"splitserve: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("splitserve: interrupted", file=sys.stderr)
        return 130
    except MemoryError:
        print("splitserve: out of memory: free some, or use a smaller workload", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        print(f"splitserve: {error.strerror or error}{where}", file=sys.stderr)
        return 1
    return exit_code
