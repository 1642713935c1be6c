"""Does `1P+1D` ever beat `2A` on this CPU? The planner picks the likeliest case, LoadGen tries it.

Each layout is planned at every token budget and runs with its best. Bounds are at p90, and a
trial lasts 20 s or 44 queries, so only cases where both layouts should reach `LEAST_QPS` are tried.
"""

import itertools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from benchmarks import race
from benchmarks.engine_steps import use_cores
from benchmarks.table import Row, record
from deploy.launch import launched
from harness.plan.api import plan
from harness.resolve import localize, resolve
from harness.results import LayoutResult
from harness.spec_file import read_spec
from harness.workload.load import load_workload
from splitserve.layout import parse_layout
from splitserve.spec import Spec

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
WORKLOADS = ("32:32", "64:8", "64:16", "64:32", "128:8", "128:16", "128:32")
TTFTS_MS = (500, 1000, 2000)
TPOTS_MS = (18, 20, 22, 25, 30, 50)
BUDGETS = (3, 4, 5, 6, 8, 12, 16, 32)
LEAST_QPS = 1.2


def planned(spec: Spec) -> list[LayoutResult]:
    """`1P+1D`, then `2A`."""
    workload = load_workload(spec)
    split = plan(structs.replace(spec, layouts=("1P+1D",)), workload).layouts[0]
    whole = (
        plan(structs.replace(spec, layouts=("2A",), max_num_tokens=budget), workload).layouts[0]
        for budget in (None, *BUDGETS)
    )
    return [split, max(whole, key=lambda result: result.valid * result.qps)]


def likeliest(base: Spec) -> tuple[Spec, list[LayoutResult]]:
    cases = []
    for workload, ttft_ms, tpot_ms in itertools.product(WORKLOADS, TTFTS_MS, TPOTS_MS):
        spec = structs.replace(base, workload=workload, ttft_ms=ttft_ms, tpot_ms=tpot_ms)
        results = planned(spec)
        if all(result.valid and result.qps >= LEAST_QPS for result in results):
            cases.append((spec, results))
    if not cases:
        raise SystemExit(f"this CPU is predicted to reach {LEAST_QPS} queries/s in no case")
    return max(cases, key=lambda case: case[1][0].qps / case[1][1].qps)


def main() -> None:
    use_cores(2, sorted(os.sched_getaffinity(0)))
    base = structs.replace(read_spec(SPEC), port=0, precision=0.1, max_output_tokens=None)
    spec, plans = likeliest(base)
    workload = load_workload(spec)
    case = f"{spec.workload}, TTFT {spec.ttft_ms:g} ms, TPOT {spec.tpot_ms:g} ms"
    print(case, flush=True)
    with ExitStack() as stack:
        urls = {}
        for each in plans:
            layout = parse_layout(each.layout)
            deployment = resolve(spec, layout, workload, groups=each.groups, benchmark=True)
            state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            urls[each.layout] = stack.enter_context(launched(localize(deployment), state_dir)).url
        starts = {each.layout: each.qps for each in plans}
        measured = list(race.race(urls, starts, spec, workload).values())

    budget = plans[1].groups[0].engine.max_num_tokens
    rows = [
        Row(
            f"`1P+1D`'s likeliest win: {case}; tokens/s",
            f"{race.figure(split)} (`1P+1D`)",
            f"{race.figure(whole)} (`2A`, {budget} tokens a step)",
            "",
            race.ratio(split, whole),
            "",
            basis,
        )
        for basis, (split, whole) in {"predicted": plans, "measured": measured}.items()
    ]
    record("cpu_split", rows)


if __name__ == "__main__":
    main()
