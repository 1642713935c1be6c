"""The plan for this CPU, from a profile alone, against the median of three sweeps.

The model, prompts and bounds are those of examples/demo.toml. Predicted and measured runs alike
last 10 s, and each sweep searches to 10%.
"""

import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from msgspec import structs

from benchmarks.engine_steps import use_cores
from benchmarks.table import Row, record
from harness.plan.api import plan
from harness.plan.costs import cpu_costs
from harness.spec_file import read_spec
from harness.sweep.run import sweep
from harness.workload.load import load_workload

DEMO = Path(__file__).parent.parent / "examples" / "demo.toml"
_SWEEPS = 3


def main():
    use_cores(2, sorted(os.sched_getaffinity(0)))
    spec = structs.replace(read_spec(DEMO), port=0, min_duration_s=10, precision=0.1, budget=None)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(cpu_costs, "cache_dir", lambda: Path(folder)),  # a profile of this run
    ):
        planned = plan(spec, load_workload(spec))
        measured = [
            result for n in range(_SWEEPS) for result in sweep(spec, Path(folder, str(n))).layouts
        ]
    rows = [
        _row(ours, [one for one in measured if one.layout == ours.layout], figure, unit)
        for ours in planned.layouts
        for figure, unit in (("tokens_per_s", "tokens/s"), ("qps", "queries/s"))
    ]
    record("plan_cpu", rows)


def _row(planned, measured, figure, unit):
    ours, rates = getattr(planned, figure), [getattr(one, figure) * one.valid for one in measured]
    median = statistics.median(rates)
    return Row(
        f"Plan against sweep on this CPU, {planned.layout}, {unit}",
        f"{ours:.1f} predicted",
        f"{median:.1f} measured ({min(rates):.1f} to {max(rates):.1f})",
        "",
        f"{ours / median:.2f}x" if median else "",
        "0.75x to 1.25x",
        "predicted, measured",
    )


if __name__ == "__main__":
    main()
