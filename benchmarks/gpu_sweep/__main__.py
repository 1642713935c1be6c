"""Sweep random weights of Llama-3.1-8B's shape on one GPU, and write one file."""

import signal
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from types import FrameType

from benchmarks.gpu_check.command import exit_code_of, parser_for
from benchmarks.gpu_sweep.checkpoint import write_random_checkpoint
from benchmarks.gpu_sweep.gpu import Gpu, take_first_gpu
from benchmarks.gpu_sweep.plans import aggregated_spec, shape_for
from benchmarks.gpu_sweep.results import Results
from benchmarks.gpu_sweep.run import GpuSweep
from harness.mlperf.progress import to_stderr
from harness.sweep.budget import parse_budget
from harness.sweep.deadline import BudgetClock
from splitserve.errors import SplitserveError
from splitserve.files import read_json, write_json

_BUDGET = "9m20s"  # leaves time to unpack before it and to stop after it, within ten minutes
_PACKAGES = {"torch", "triton", "numba", "ai-dynamo-runtime", "nixl-cu12", "mlcommons-loadgen"}
_SHARING = "1P+1D is predicted with every step twice as long, as if both workers were always busy."
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


class Stopped(KeyboardInterrupt):
    """Unwinds as Ctrl-C does, which stops every process that was started."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped("the budget ran out" if number == signal.SIGALRM else "it was interrupted")


def measure(out: Path, budget_s: float) -> Results:
    results = Results(versions=_versions(), error="it was killed, or is still running")
    write_json(out, results)  # refuses a bad path before any work
    for number in _STOPS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _stop)
    # A search watches the clock, but planning and a worker's start do not.
    signal.setitimer(signal.ITIMER_REAL, min(budget_s, 1e6))
    with tempfile.TemporaryDirectory(prefix="splitserve-gpu-sweep-") as name:
        folder, checkpoint = Path(name), Path(name, "random")
        sweep = GpuSweep(results, lambda: write_json(out, results), folder, BudgetClock(), budget_s)
        try:
            with sweep.timed("finding a GPU"):
                gpu = results.gpu = take_first_gpu()
            results.notes = [*_notes(gpu), _SHARING]
            to_stderr("\n".join(results.notes))
            with sweep.timed("writing weights"):
                write_random_checkpoint(checkpoint, shape_for(gpu))
            sweep.run(aggregated_spec(gpu, checkpoint))
            results.error = None
        except (Stopped, SplitserveError, OSError) as error:
            results.error = str(error)
        finally:
            for number in _STOPS:  # all that is left is to store the file and delete the weights
                signal.signal(number, signal.SIG_IGN)
            sweep.save()
    return results


def _versions() -> dict[str, str]:
    versions = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: found.version for name, found in sorted(versions.items()) if found}


def _notes(gpu: Gpu | None) -> list[str]:
    if gpu is None:
        return [
            "There is no GPU, so this is a small random model on one CPU core, with "
            "CNN/DailyMail's prompt lengths and short answers. It says nothing of a GPU's speed."
        ]
    notes = [
        "This is Llama-3.1-8B's shape with random bf16 weights, on CNN/DailyMail's lengths. "
        "The trials are far shorter than MLPerf's, in the plan too, which raises the valid rate.",
    ]
    if not gpu.is_in_catalogue:
        notes.append(
            f"The planner does not know this GPU. Every prediction is for {gpu.planned_as}, "
            "so a difference is not the planner's error."
        )
    return notes


def main() -> int:
    parser = parser_for("gpu_sweep", __doc__)
    parser.add_argument("--budget", default=_BUDGET, help="stop after so long (%(default)s)")
    arguments = parser.parse_args()
    if arguments.show:
        results = read_json(arguments.show, Results)
    else:
        results = measure(arguments.out, parse_budget(arguments.budget))
        to_stderr(f"Wrote {arguments.out}.")
    print(results.to_text())
    return 0 if results.succeeded else 1


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
