"""The entry point. A command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import os
import signal
import sys
from importlib.metadata import version
from typing import Any, NamedTuple

from splitserve.errors import SplitserveError
from splitserve.host import require_linux


class Command(NamedTuple):
    summary: str
    usage: str  # what it must be given; `--help` lists the rest
    example: str


COMMANDS = {
    "plan": Command(
        "predict each layout's best valid rate, with no GPU",
        "[SPEC]",
        "--model llama2-70b --device h200 --devices 8 --price 3.50 --out plan",
    ),
    "size": Command(
        "find the cheapest fleet for a rate or for traffic over time",
        "[SPEC] (--qps N | --rates FILE) --offer DEVICE:PRICE",
        "--model llama2-70b --qps 100 --offer h100:2.50 --offer b200:5.00",
    ),
    "sweep": Command(
        "measure layouts under MLPerf LoadGen, and name the best",
        "[SPEC] --out DIR",
        "machine.toml --layout 8A --layout 3P+5D --budget 3h --out sweep",
    ),
    "report": Command(
        "write a plan, sizing or sweep as one HTML page, and as CSV",
        "[RESULTS]",
        "plan --out to-send",
    ),
    "deploy": Command(
        "write a shell launcher, a Compose file or a Kubernetes resource",
        "[SPEC] --target TARGET --out DIR",
        "--from plan --target compose --out deployment",
    ),
    "serve": Command(
        "run an OpenAI-compatible endpoint until SIGINT or SIGTERM", "[SPEC]", "--layout 1P+1D"
    ),
    "status": Command("show a running deployment's workers, load and KV blocks", "", "--watch"),
    "resplit": Command("change a running deployment's layout", "--layout LAYOUT", "--layout 2P+6D"),
    "bench": Command(
        "run LoadGen against any OpenAI-compatible endpoint",
        "[SPEC] (--url URL --out DIR | --log LOG)",
        "--url http://127.0.0.1:8000 --workload 1000:200 --qps 5,10 --out run",
    ),
    "accuracy": Command(
        "score answers as MLPerf does, and run TEST06", "[SPEC]", "--from sweep --out accuracy"
    ),
    "submission": Command(
        "lay results out as MLPerf requires",
        "DIR... --out DIR --submitter NAME --system NAME",
        "sweep accuracy --out tree --submitter Acme --system H200x8",
    ),
    "calibrate": Command(
        "fit the planner to your own measurements",
        "[SPEC] RESULTS...",
        "sweep --out calibration.json",
    ),
    "doctor": Command(
        "check this machine, and say how to fix each fault",
        "[SPEC]",
        "--device h200 --layout 3P+5D --backend vllm",
    ),
}
# These start, ask or describe a deployment on this machine.
_ON_LINUX = ("sweep", "serve", "status", "resplit", "submission", "doctor")


class _Parser(argparse.ArgumentParser):
    def __init__(self, *, example: str, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._example = example

    def format_help(self) -> str:
        return f"example:\n  {self.prog} {self._example}\n\n{super().format_help()}"


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="splitserve",
        example=f"plan {COMMANDS['plan'].example}",
        description="Find, measure and serve the best split of prefill and decode.",
        epilog="`splitserve COMMAND --help` has a command's flags.",
    )
    parser.add_argument("--version", action="version", version=version("splitserve"))
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, (summary, usage, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=" ".join(f"%(prog)s {usage} [options]".split()),
            example=example,
        )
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
