"""A plan's rows, from what a search found."""

from msgspec import structs

from harness.plan.checks import MAX_CONCURRENCY
from harness.plan.costs.machines import Machine
from harness.plan.explain.limits import closed_loop_state, limited_by, state_at
from harness.plan.search.admission_limits import with_admission
from harness.plan.search.closed_loop import ClosedLoopSearch
from harness.plan.search.error_range import at_edge
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.runs import Groups, Run, Runs
from harness.results import LayoutResult, LoadPoint
from splitserve.config.layout import Layout

_CLEAR_OVERLOAD = 2.0
_CURVE_LOADS = (0.3, 0.6, 0.9)
_CURVE_CONCURRENCIES = tuple(2.0**power for power in range(-6, 3))


def row_at_best_rate(search: LayoutSearch, layout: Layout) -> LayoutResult:
    runs, rate, ends = search.runs, search.rates[layout], search.ranges[layout]
    point, is_tuned = runs.point(rate.run), layout in search.finalists
    if rate.qps or ends.high_tokens_per_s:
        point = _with_range(point, ends.low_tokens_per_s, ends.high_tokens_per_s)
    lighter = []
    if is_tuned and rate.qps and not runs.is_offline:
        lighter = [runs.run(rate.groups, load * rate.qps, short=True) for load in _CURVE_LOADS]
    row = _row(runs, search.sizer.machine, layout, rate.run, point, limited_by(runs, rate, point))
    points = (*map(runs.point, lighter), point)
    return structs.replace(row, groups=_deployed(search, layout), points=points, tuned=is_tuned)


def row_at_rate(search: LayoutSearch, layout: Layout, qps: float) -> LayoutResult:
    """With the settings that are best at the layout's limit, as it would be deployed."""
    runs, machine, groups = search.runs, search.sizer.machine, search.rates[layout].groups
    is_tuned = layout in search.finalists
    run, fast, slow = (
        _run_at(search, layout, each, qps)
        for each in (groups, *(at_edge(groups, edge) for edge in machine.edges))
    )
    point = _with_range(runs.point(run), runs.tokens_per_s(slow), runs.tokens_per_s(fast))
    words = state_at(runs, run, point)
    if run.valid and not slow.valid:
        words += ", but not at the low end of the range"
    elif fast.valid and not run.valid:
        words += "; within its bounds at the high end of the range"
    row = _row(runs, machine, layout, run, point, words)
    return structs.replace(row, groups=_deployed(search, layout), points=(point,), tuned=is_tuned)


def closed_loop_row(search: ClosedLoopSearch, layout: Layout, with_curve: bool) -> LayoutResult:
    """The curve is of the same workers at other concurrencies."""
    runs, machine, run = search.runs, search.sizer.machine, search.found[layout]
    fast, slow = (
        runs.tokens_per_s(runs.run_closed(at_edge(run.groups, edge), search.concurrency))
        for edge in machine.edges
    )
    point = _with_range(runs.point(run), slow, fast)
    shares = _CURVE_CONCURRENCIES if with_curve else (1,)
    counts = {min(max(round(share * search.concurrency), 1), MAX_CONCURRENCY) for share in shares}
    points = tuple(
        point if count == search.concurrency else runs.point(runs.run_closed(run.groups, count))
        for count in sorted(counts)
    )
    row = _row(runs, machine, layout, run, point, closed_loop_state(runs, run, point))
    return structs.replace(
        row, groups=with_admission(runs, run), points=points, tuned=layout not in search.untuned
    )


def _row(
    runs: Runs, machine: Machine, layout: Layout, run: Run, point: LoadPoint, words: str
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
        share_of_limit=per_device
        / (machine.limit_qps(runs.shape_in(run)) * (runs.shape.decodes + 1)),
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
    """Admission limits take simulations of their own, which only a tuned layout is worth."""
    rate = search.rates[layout]
    return with_admission(search.runs, rate) if layout in search.finalists else rate.groups


def _run_at(search: LayoutSearch, layout: Layout, groups: Groups, qps: float) -> Run:
    """An overload shows in a run no longer than the one that found the limit."""
    runs, limit = search.runs, search.rates[layout].run
    if qps > _CLEAR_OVERLOAD * limit.qps and limit.valid:
        run = runs.run(groups, qps, length=len(limit.queries.arrivals_ms))
    else:
        run = runs.run(groups, qps, short=layout not in search.finalists)
    # A short run can end before its queue has grown.
    is_doubtful = run.valid and run.is_cut and qps > runs.most_qps(groups, run)
    return runs.run(groups, qps) if is_doubtful else run
