"""The plan for this CPU, from a profile alone, against the median of three sweeps.

The first case is examples/demo.toml, and the second has longer requests in the fast mode. The costs
of serving were measured on neither. Prefix caching is off for both sides, as in any sweep of these
workloads. Predicted and measured runs alike last 10 s, and each sweep searches to 5%.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from msgspec import structs

from benchmarks.engine_steps import MODES, use_cores
from benchmarks.server_peer import SPEC, WORKLOAD
from benchmarks.table import Row, record
from harness.plan.api import plan
from harness.plan.costs import cpu_costs
from harness.spec_file import read_spec
from harness.sweep.run import sweep
from harness.workload.load import load_workload
from splitserve.config.spec import Spec

_SWEEPS = 3
_LONGER = {"workload": WORKLOAD, "max_output_tokens": None, **MODES["fast"]}
_CASES = {"Exact, `sample`": {}, f"Fast, `{WORKLOAD}`": _LONGER}


def rows_of(case: str, spec: Spec) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(cpu_costs, "cache_dir", lambda: Path(folder)),  # a profile of this run
    ):
        planned = plan(spec, load_workload(spec))
        swept = [row for n in range(_SWEEPS) for row in sweep(spec, Path(folder, str(n))).layouts]
    for ours in planned.layouts:
        for figure, unit in (("tokens_per_s", "tokens/s"), ("qps", "queries/s")):
            rates = [getattr(one, figure) * one.valid for one in swept if one.layout == ours.layout]
            predicted, median = getattr(ours, figure), statistics.median(rates)
            yield Row(
                f"{case}, `{ours.layout}`, {unit}",
                f"{predicted:.1f} planned",
                f"{median:.1f} swept ({min(rates):.1f} to {max(rates):.1f})",
                "",
                f"{predicted / median:.2f}x" if median else "",
                "within 20%",
                "predicted, measured",
            )


def main() -> None:
    use_cores(2, sorted(os.sched_getaffinity(0)))
    keys = {"min_duration_s": 10, "precision": 0.05, "budget": None, "prefix_caching": False}
    spec = structs.replace(read_spec(SPEC), port=0, **keys)
    cases = {case: structs.replace(spec, **changes) for case, changes in _CASES.items()}
    record("plan_cpu", [row for case in cases.items() for row in rows_of(*case)])


if __name__ == "__main__":
    main()
