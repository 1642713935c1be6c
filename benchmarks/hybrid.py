"""Hybrids against their rivals on the reference machine: 8 x RTX PRO 6000, llama2-70b.

Twelve cells: three workloads at four TPOT bounds, with p99 TTFT 2,000 ms and runs of 600 s. In each
cell a whole plan picks the three leading layouts of each kind. Those nine are then tuned by
the same moves and simulated at full length. The ratio is the best hybrid over the best of the rest.
"""

from msgspec import structs

from benchmarks.table import Row, record
from harness.plan.api import plan, with_usual_length
from harness.plan.search.candidates import KINDS, kind_of
from harness.results import LayoutResult, Results
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

WORKLOADS = ("openorca", "1000:500", "3000:200")
TPOT_BOUNDS_MS = (40, 60, 100, 200)
_LEADERS = 3


def cell_spec(workload: str, tpot_ms: float) -> Spec:
    spec = Spec(model="llama2-70b", device="rtx-pro-6000", devices=8)
    return with_usual_length(structs.replace(spec, workload=workload, tpot_ms=tpot_ms))


def best_of_each_kind(spec: Spec) -> list[LayoutResult]:
    """Aggregated, split and hybrid."""
    workload = load_workload(spec)
    leaders = [each.layout for kind in _by_kind(plan(spec, workload)) for each in kind[:_LEADERS]]
    final = plan(structs.replace(spec, layouts=tuple(leaders)), workload)
    return [kind[0] for kind in _by_kind(final)]


def _by_kind(results: Results) -> list[list[LayoutResult]]:
    return [
        [each for each in results.layouts if kind_of(parse_layout(each.layout)) == kind]
        for kind in KINDS
    ]


def _described(result: LayoutResult) -> str:
    return f"{result.layout} {result.tokens_per_s:,.0f}" if result.valid else "none valid"


def main() -> None:
    rows = []
    for workload in WORKLOADS:
        for tpot_ms in TPOT_BOUNDS_MS:
            *rivals, hybrid = best_of_each_kind(cell_spec(workload, tpot_ms))
            ratio = hybrid.tokens_per_s / max(each.tokens_per_s for each in rivals if each.valid)
            assert hybrid.share_of_limit
            rows.append(
                Row(
                    f"Best hybrid, {workload}, TPOT {tpot_ms} ms, tokens/s",
                    _described(hybrid),
                    "; ".join(map(_described, rivals)),
                    f"{hybrid.tokens_per_s / hybrid.share_of_limit:,.0f}",
                    f"{ratio:.2f}x",
                    "1.05x in some cell",
                    "predicted",
                )
            )
    record("hybrid", rows)


if __name__ == "__main__":
    main()
