"""A plan's rows, from what a search found."""

from msgspec import structs

from harness.plan.costs.machines import Machine
from harness.plan.explain.limits import limited_by, state_at
from harness.plan.search.error_range import at_edge
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Groups, Runs
from harness.plan.search.streaming import with_stream_interval
from harness.results import LayoutResult, LoadPoint
from splitserve.config.layout import Layout

_CURVE_LOADS = (0.3, 0.6, 0.9)


def row_at_best_rate(search: LayoutSearch, layout: Layout) -> LayoutResult:
    runs, rate, ends = search.runs, search.rates[layout], search.ranges[layout]
    point, is_tuned = runs.point(rate.run), layout in search.finalists
    if rate.qps or ends.high_tokens_per_s:
        point = _with_range(point, ends.low_tokens_per_s, ends.high_tokens_per_s)
    lighter = []
    if is_tuned and rate.qps and not runs.is_offline:
        lighter = [runs.run(rate.groups, load * rate.qps, short=True) for load in _CURVE_LOADS]
    row = row_of(runs, search.sizer.machine, layout, point, limited_by(runs, rate, point))
    points = (*map(runs.point, lighter), point)
    return structs.replace(row, groups=_deployed(search, layout), points=points, tuned=is_tuned)


def row_at_rate(search: LayoutSearch, layout: Layout, qps: float) -> LayoutResult:
    """With the settings that are best at the layout's limit, as it would be deployed."""
    runs, machine, groups = search.runs, search.sizer.machine, search.rates[layout].groups
    is_tuned = layout in search.finalists
    run, fast, slow = (
        runs.run(each, qps, short=not is_tuned)
        for each in (groups, *(at_edge(groups, edge) for edge in machine.edges))
    )
    point = _with_range(runs.point(run), runs.tokens_per_s(slow), runs.tokens_per_s(fast))
    words = state_at(runs, run, point)
    if run.valid and not slow.valid:
        words += ", but not at the low end of the range"
    elif fast.valid and not run.valid:
        words += "; within its bounds at the high end of the range"
    row = row_of(runs, machine, layout, point, words)
    return structs.replace(row, groups=_deployed(search, layout), points=(point,), tuned=is_tuned)


def row_of(
    runs: Runs, machine: Machine, layout: Layout, point: LoadPoint, words: str
) -> LayoutResult:
    row = LayoutResult(
        **structs.asdict(point), layout=str(layout), basis="predicted", limited_by=words
    )
    if not (point.valid or point.concurrency):
        return row
    per_device, price = point.tokens_per_s / layout.num_devices, runs.spec.price
    return structs.replace(
        row,
        tokens_per_s_per_device=per_device,
        cost_per_million_tokens=price * 1e6 / (3600 * per_device) if price else None,
        share_of_limit=per_device / (machine.limit_qps(runs.shape) * (runs.shape.decodes + 1)),
    )


def failed_row(layout: Layout, reason: str) -> LayoutResult:
    return LayoutResult(
        layout=str(layout),
        basis="predicted",
        valid=False,
        qps=0.0,
        tokens_per_s=0.0,
        limited_by=reason,
        error=reason,
    )


def _with_range(point: LoadPoint, low: float, high: float) -> LoadPoint:
    return structs.replace(
        point,
        tokens_per_s_low=min(low, point.tokens_per_s),
        tokens_per_s_high=max(high, point.tokens_per_s),
    )


def _deployed(search: LayoutSearch, layout: Layout) -> Groups:
    runs, rate = search.runs, search.rates[layout]
    return with_stream_interval(runs.spec, rate.groups, runs.tokens_per_s(rate.run))
