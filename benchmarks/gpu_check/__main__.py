"""Check the engine's GPU path, time it with Llama-3.1-8B's shape, and write one file."""

import os
import sys
from importlib.metadata import version

from benchmarks.gpu_check.command import exit_code_of, parser_for
from benchmarks.gpu_check.planner import add_planner_figures
from benchmarks.gpu_check.results import Results
from splitserve.errors import BadInput
from splitserve.files import read_json, write_json

_LEAST_FREE_BYTES = 38e9  # two engines' weights, during the hand-off


def measure() -> Results:
    import torch

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        print("No GPU: checking a small model under Triton's interpreter.", file=sys.stderr)
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    elif (free_bytes := torch.cuda.mem_get_info()[0]) < _LEAST_FREE_BYTES:
        raise BadInput(
            f"the check needs {_LEAST_FREE_BYTES / 1e9:.0f} GB of GPU memory, and "
            f"{free_bytes / 1e9:.0f} GB are free: choose another GPU with CUDA_VISIBLE_DEVICES"
        )
    from benchmarks.gpu_check.exactness import check_logits, check_sampling
    from benchmarks.gpu_check.handoff import check_handoff
    from benchmarks.gpu_check.models import random_model
    from benchmarks.gpu_check.timing import measure_ceilings, time_steps

    model = random_model(torch.device("cuda:0" if has_gpu else "cpu"))
    print("Checking logits, sampling and a hand-off.", file=sys.stderr)
    checks = [*check_logits(model), check_sampling(model)]
    torch.cuda.empty_cache()
    results = Results(
        gpu=torch.cuda.get_device_name() if has_gpu else None,
        versions={"torch": str(torch.__version__), "Triton": version("triton")},
        checks=[*checks, check_handoff(model)],
    )
    if has_gpu:
        print("Timing steps.", file=sys.stderr)
        results.measured, results.steps = measure_ceilings(), time_steps(model)
    return results


def main() -> int:
    arguments = parser_for("gpu_check", __doc__).parse_args()
    results = read_json(arguments.show, Results) if arguments.show else measure()
    if not arguments.show:
        write_json(arguments.out, results)  # kept, whatever the planner makes of this GPU
    add_planner_figures(results)
    print(results.to_text())
    if not arguments.show:
        write_json(arguments.out, results)
        print(f"Wrote {arguments.out}.", file=sys.stderr)
    return 0 if all(check.passed for check in results.checks) else 1


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
