"""Does `1P+1D` ever beat `2A` on this CPU? The planner picks the likeliest case, LoadGen tries it.

Under loose bounds `2A` wins, since `1P+1D` leaves a core partly idle. Under tight ones `2A` must
cut prompts into chunks of a few tokens, and even those slow its streams.

Bounds are tried as multiples of a lone request's latencies, so the cases suit any CPU. `2A` depends
on its token budget, and so runs at the two that are predicted best. Bounds are at p90, and a trial
lasts 20 s or 44 queries, so only cases where both layouts should reach `LEAST_QPS` are tried,
and a search gives up at half that rate.
"""

import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from benchmarks import race
from benchmarks.engine_steps import use_cores
from benchmarks.table import Row, record
from deploy.launch import launched
from harness.plan.api import groups_for, plan
from harness.resolve import localize, resolve
from harness.results import LayoutResult, LoadPoint
from harness.spec_file import read_spec
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.policy.step_costs import StepWork

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
WORKLOADS = ((64, 16), (64, 32), (128, 16), (128, 32), (256, 32))
TTFT_TIMES = (2.5, 3.5, 6)
TPOT_TIMES = (2, 2.5, 3)  # below 2, a shared machine's own swings decide a trial
BUDGETS = (3, 4, 6, 8, 10, 12, 16, 24, 48)
LEAST_QPS = 1.5


def cases(base: Spec) -> Iterator[Spec]:
    [group] = groups_for(base, parse_layout("2A"), None)
    assert group.costs
    for (prompt, answer), ttft, tpot in itertools.product(WORKLOADS, TTFT_TIMES, TPOT_TIMES):
        prefill = StepWork(num_prefill_tokens=prompt, num_prefill_pairs=prompt**2 / 2)
        decode = StepWork(num_decodes=1, num_context_tokens=prompt)
        yield structs.replace(
            base,
            workload=f"{prompt}:{answer}",
            ttft_ms=round(ttft * group.costs.step_ms(prefill), -1),
            tpot_ms=round(tpot * group.costs.step_ms(decode)),
        )


def planned(spec: Spec) -> dict[str, LayoutResult]:
    """`1P+1D`, then `2A` at its two best budgets."""
    workload = load_workload(spec)

    def planned_as(layout: str, budget: int | None = None) -> LayoutResult:
        changed = structs.replace(spec, layouts=(layout,), max_num_tokens=budget)
        return plan(changed, workload).layouts[0]

    whole = {f"`2A`, {budget} tokens a step": planned_as("2A", budget) for budget in BUDGETS}
    ranked = sorted(whole.items(), key=lambda pair: -pair[1].valid * pair[1].qps)
    return {"`1P+1D`": planned_as("1P+1D")} | dict(ranked[:2])


def likeliest(base: Spec) -> tuple[Spec, dict[str, LayoutResult]]:
    found = []
    for spec in cases(base):
        plans = planned(spec)
        split, whole, _ = plans.values()
        if all(result.valid and result.qps >= LEAST_QPS for result in (split, whole)):
            found.append((split.qps / whole.qps, spec, plans))
    if not found:
        raise SystemExit(f"this CPU is predicted to reach {LEAST_QPS} queries/s in no case")
    return max(found, key=lambda case: case[0])[1:]


def row(case: str, basis: str, results: Mapping[str, LoadPoint | None]) -> Row:
    split, *others = results
    whole = max(others, key=lambda name: each.tokens_per_s if (each := results[name]) else 0)
    ours, peer = (f"{race.figure(results[name])} ({name})" for name in (split, whole))
    ratio = race.ratio(results[split], results[whole])
    return Row(f"`1P+1D`'s likeliest win: {case}; tokens/s", ours, peer, "", ratio, "", basis)


def main() -> None:
    use_cores(2, sorted(os.sched_getaffinity(0)))
    base = structs.replace(
        read_spec(SPEC), port=0, precision=0.1, max_output_tokens=None, budget=None
    )
    spec, plans = likeliest(base)
    workload = load_workload(spec)
    case = f"{spec.workload}, TTFT {spec.ttft_ms:g} ms, TPOT {spec.tpot_ms:g} ms"
    print(case, flush=True)
    with ExitStack() as stack:
        entrants = {}
        for name, each in plans.items():
            layout = parse_layout(each.layout)
            deployment = resolve(spec, layout, workload, groups=each.groups, benchmark=True)
            state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            url = stack.enter_context(launched(localize(deployment), state_dir)).url
            entrants[name] = race.Entrant({each.layout: url}, each.qps)
        best = race.race(entrants, spec, workload, LEAST_QPS / 2)
    measured = {name: best[name].trial if name in best else None for name in plans}
    record("cpu_split", [row(case, "predicted", plans), row(case, "measured", measured)])


if __name__ == "__main__":
    main()
