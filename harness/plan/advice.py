"""A plan for someone who already serves: with the traffic seen, and today's layout."""

import msgspec
from msgspec import structs

from harness.gpus import devices_of, with_gpus
from harness.mlperf.progress import Say
from harness.plan.api import plan, predict
from harness.plan.from_spec.checks import named_layouts
from harness.plan.from_spec.questions import question_of
from harness.results import LayoutResult, LoadPoint, Results
from harness.workload.load import load_workload
from harness.workload.metrics.traffic import Traffic
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import DEFAULT_MODEL, Spec


class Side(msgspec.Struct, frozen=True, kw_only=True):
    """A layout at the most load that it takes, which is none if it always misses the bounds."""

    layout: str
    tokens_per_s: float
    qps: float
    sessions: int | None
    limited_by: str
    at_observed_rate: LoadPoint | None


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    layout: str
    sides: tuple[Side, ...]  # today's layout, and the best if that is another
    gain: float | None  # of the best, as a share of today's load; None if today's takes none
    change_to: str | None  # None unless the gain is beyond the planner's error
    verdict: str
    commands: tuple[str, ...] = ()


class Advice(Results, frozen=True, kw_only=True):
    """It is read back as `Results`, whose verdict and notes say the same in words."""

    traffic: Traffic | None = None
    current: Comparison | None = None


def with_current(spec: Spec, current: Layout) -> Spec:
    """The devices are today's, unless the spec has its own."""
    if not (spec.devices or spec.layouts):
        kinds = devices_of(current, spec.device)
        spec = structs.replace(spec, gpus=dict(kinds))
    return with_gpus(spec, [current])


def advise(
    spec: Spec,
    traffic: Traffic | None,
    current: Layout | None,
    *,
    qps: float | None,
    with_map: bool,
    say: Say,
) -> Advice:
    workload = load_workload(spec)
    if current:  # refuse it before the search, and not after
        named_layouts(_naming(spec, current))
    results = plan(spec, workload, qps=qps, with_map=with_map, say=say)
    if traffic:
        is_guess = spec.model == DEFAULT_MODEL != traffic.model
        guess = (f"This plan is for {spec.model}: give --model if the server has another.",)
        results = structs.replace(
            results, notes=(*guess * is_guess, *traffic.notes, *results.notes)
        )
    advice = Advice(**structs.asdict(results), traffic=traffic)
    if current is None:
        return advice
    is_at_most = qps is None and not spec.sessions
    known = {row.layout: row for row in results.layouts if row.tuned and is_at_most}

    def row_of(layout: Layout) -> LayoutResult:
        """A layout's row is the same whether it was named or found."""
        named = _naming(spec, layout)
        return known.get(named.layouts[0]) or plan(named, workload, say=say).layouts[0]

    rows = [row_of(current)]
    leader = results.layouts[0]  # at a rate that none takes, the one that comes nearest
    if leader.layout != rows[0].layout and (results.best or not is_at_most) and leader.groups:
        rows.append(row_of(parse_layout(leader.layout)))
    sides = tuple(_side(spec, workload, row, traffic.qps if traffic else None) for row in rows)
    comparison = _compared(sides, question_of(spec, workload).error)
    if traffic and traffic.peak_qps and sides[-1].at_observed_rate:
        verdict = comparison.verdict + _against_demand(sides, traffic.peak_qps)
        comparison = structs.replace(comparison, verdict=verdict)
    tuned = {row.layout: row for row in rows if is_at_most and row.layout not in known}
    return structs.replace(
        advice,
        layouts=tuple(tuned.get(row.layout, row) for row in results.layouts),
        current=comparison,
        verdict=f"{results.verdict} {comparison.verdict}",
    )


def _naming(spec: Spec, layout: Layout) -> Spec:
    """Today's layout may have more devices than the plan is for."""
    devices = max(spec.devices or 0, layout.num_devices * (not spec.oversubscribe)) or None
    return with_gpus(structs.replace(spec, layouts=(str(layout),), sessions=None, devices=devices))


def _side(spec: Spec, workload: Workload, row: LayoutResult, qps: float | None) -> Side:
    counts = row.valid or bool(row.concurrency and not spec.has_bounds)
    is_open = spec.scenario != "offline" and not spec.concurrency
    return Side(
        layout=row.layout,
        tokens_per_s=row.tokens_per_s * counts,
        qps=row.qps * counts,
        sessions=row.sessions if counts else None,
        limited_by=row.limited_by,
        at_observed_rate=predict(spec, row.groups, workload, qps)
        if qps and row.groups and is_open
        else None,
    )


def _compared(sides: tuple[Side, ...], error: float) -> Comparison:
    today, best = sides[0], sides[-1]
    unit = "sessions" if best.sessions else "tokens/s"
    before, after = (side.sessions or side.tokens_per_s for side in (today, best))
    is_clear = before < (1 - error) * after
    if not after and not before:
        verdict = f"Today's {today.layout} meets the bounds at no rate: {today.limited_by}."
    elif not before:
        verdict = f"Change to {best.layout}: today's {today.layout} meets the bounds at no rate."
    elif after <= before:
        verdict = f"Keep today's {today.layout}: no layout here is predicted to serve more."
    else:
        gain = (
            f"predicted to serve {after / before - 1:.0%} more than today's {today.layout}, "
            f"{after:,.0f} against {before:,.0f} {unit}, with both tuned"
        )
        verdict = (
            f"Change to {best.layout}, which is {gain}."
            if is_clear
            else f"Keep today's layout. {best.layout} is {gain}: within the planner's error."
        )
    return Comparison(
        layout=today.layout,
        sides=sides,
        gain=after / before - 1 if before else None,
        change_to=best.layout if is_clear else None,
        verdict=verdict,
    )


def _against_demand(sides: tuple[Side, ...], peak_qps: float) -> str:
    demand = f"the measured {peak_qps:.3g} queries/s"
    if peak_qps <= sides[0].qps:
        return (
            f" Today's layout is predicted to hold {demand}, at {peak_qps / sides[0].qps:.0%} load."
        )
    if peak_qps <= sides[-1].qps:
        return f" Only {sides[-1].layout} of the two holds {demand}."
    return (
        f" That is short of {demand}: `splitserve size --qps {peak_qps:.3g}` finds a fleet for it."
    )
