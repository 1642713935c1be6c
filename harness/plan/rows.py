"""A plan's rows, from its trials."""

from msgspec import structs

from harness.plan.explain.limits import limited_by, state_at
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import Run
from harness.plan.pools import Groups, with_costs, with_generating
from harness.plan.question import Question
from harness.plan.search.trials import Trials
from harness.results import LayoutResult, LoadPoint
from splitserve.config.layout import Layout

_CLEAR_OVERLOAD = 2.0


def row_at_most_load(
    trials: Trials, layout: Layout, price: float | None, *, with_curve: bool
) -> LayoutResult:
    load, run, ends = trials.load, trials.runs[layout], trials.ranges[layout]
    point = load.point(run)
    if ends.high_tokens_per_s:
        low, high = ends.low_tokens_per_s, ends.high_tokens_per_s
        if point.sessions:  # the search's figures are in proportion to the sessions
            low, high = (each / load.tokens_per_s(run) for each in (low, high))
            point = structs.replace(
                point,
                sessions_low=round(low * point.sessions),
                sessions_high=round(high * point.sessions),
            )
            low, high = low * point.tokens_per_s, high * point.tokens_per_s
        point = _with_range(point, low, high)
    curve = load.curve(run) if with_curve else [run]
    points = tuple(point if each is run else load.point(each) for each in curve)
    row = _row(trials, layout, run, point, limited_by(load, run, point), price)
    return structs.replace(row, points=points)


def row_at_rate(trials: Trials, layout: Layout, price: float | None, qps: float) -> LayoutResult:
    """With the settings that are best at the layout's limit, as it would be deployed.

    For sessions, `qps` is an amount of them.
    """
    load, limit = trials.load, trials.runs[layout]
    assert isinstance(load, Rate)

    def run_of(groups: Groups) -> Run:
        """An overload shows in a run no longer than the one that found the limit."""
        if qps > _CLEAR_OVERLOAD * limit.qps and limit.valid:
            run = load.run(groups, qps, length=len(limit.queries))
        else:
            run = load.run(groups, qps, short=layout not in trials.finished)
        # A short run can end before its queue has grown.
        is_doubtful = run.valid and run.is_cut and qps > load.believable_qps(groups, run)
        return load.run(groups, qps) if is_doubtful else run

    run = run_of(limit.groups)
    fast, slow = (run_of(with_costs(limit.groups, edge.apply)) for edge in trials.question.edges)
    point = _with_range(load.point(run), *(load.point(each).tokens_per_s for each in (slow, fast)))
    words = state_at(load, run, point)
    if run.valid and not slow.valid:
        words += ", but not at the low end of the range"
    elif fast.valid and not run.valid:
        words += "; within its bounds at the high end of the range"
    return _row(trials, layout, run, point, words, price)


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


def _row(
    trials: Trials, layout: Layout, run: Run, point: LoadPoint, words: str, price: float | None
) -> LayoutResult:
    limit = trials.runs[layout]
    row = LayoutResult(
        **structs.asdict(point),
        points=(point,),
        layout=str(layout),
        basis="predicted",
        limited_by=words,
        groups=with_generating(limit.groups, admission=trials.load.planned(limit)),
        tuned=layout in trials.finished,
        priced_by=_priced_by(trials.question, layout),
    )
    if not (point.valid or point.concurrency):
        return row
    per_device = point.tokens_per_s / layout.num_devices
    return structs.replace(
        row,
        tokens_per_s_per_device=per_device,
        cost_per_million_tokens=price * 1e6 / (3600 * per_device) if price else None,
        share_of_limit=point.tokens_per_s / _limit_tokens_per_s(trials.question, layout, run),
    )


def _priced_by(question: Question, layout: Layout) -> dict[str, str]:
    """By roofline, if so in either pool."""
    pairs = (pair for pool in layout.pools for pair in question.machine(pool).pricing().items())
    return dict(sorted(pairs, key=lambda pair: pair[1] == "roofline"))


def _limit_tokens_per_s(question: Question, layout: Layout, run: Run) -> float:
    request = question.load.request_in(run)
    qps = sum(pool.num_devices * question.machine(pool).limit_qps(request) for pool in layout.pools)
    return qps * (request.decodes + 1)


def _with_range(point: LoadPoint, low: float, high: float) -> LoadPoint:
    return structs.replace(
        point,
        tokens_per_s_low=min(low, point.tokens_per_s),
        tokens_per_s_high=max(high, point.tokens_per_s),
    )
