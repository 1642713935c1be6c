"""A plan's answer, in a sentence or two."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from harness.models import PRESETS, bounds_of, weights_of
from harness.plan.costs.fitted import fitted
from harness.plan.search.candidates import complexity, kind_of
from harness.plan.search.hybrids import as_split
from harness.results import LayoutResult, Published
from harness.workload.workload import Workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

Figure = Callable[[LayoutResult], float]

_MOST_NAMED = 3
_TIE = 1.01


def best_first(rows: Sequence[LayoutResult], error: float) -> list[LayoutResult]:
    """From rows in order of rate. Among those too close to call, the best low end goes first."""
    least = (1 - error) * rows[0].tokens_per_s if rows else 0.0
    close = [row for row in rows if row.valid and row.tokens_per_s >= least]
    best = max(_distinct(close), key=_low, default=None)
    if best is None:
        return list(rows)
    return [
        best,
        *(structs.replace(row, too_close_to_call=True) for row in close if row is not best),
        *(row for row in rows if all(row is not other for other in close)),
    ]


def contenders(ranked: Sequence[LayoutResult]) -> tuple[str, ...]:
    """The best layout and those that beat it somewhere in the range; nothing if none does."""
    names = [rival.layout for rival, _ in _upsets(ranked).values()]
    return tuple(dict.fromkeys((ranked[0].layout, *names))) if names else ()


def verdict(ranked: Sequence[LayoutResult], error: float) -> str:
    best = ranked[0]
    if best.error:
        return f"No layout can run: {best.error}."
    if not best.valid:
        return f"No layout meets the bounds. The nearest is {best.layout}: {best.limited_by}."
    answer = f"{best.layout} is predicted to serve {_rate(best)}{_against_other_kind(ranked)}."
    if best.tokens_per_s_low == 0:
        answer += " At the low end it meets the bounds at no rate."
    return " ".join(filter(None, (answer, *_doubts(ranked, error))))


def closed_loop_verdict(ranked: Sequence[LayoutResult], concurrency: int, error: float) -> str:
    best = ranked[0]
    if best.error:
        return f"No layout can run: {best.error}."
    answer = f"With {concurrency:,} in flight, {best.layout} is predicted to serve {_rate(best)}"
    if best.tokens_per_s_per_user:
        answer += f" at {best.tokens_per_s_per_user:,.1f} a user"
    answer += f"{_against_other_kind(ranked)}."
    if not best.valid:
        answer += f" No layout meets the bounds: {best.limited_by}."
    return " ".join((answer, *_doubts(ranked, error)))


def verdict_at(ranked: Sequence[LayoutResult], qps: float) -> str:
    best, num_valid = ranked[0], sum(each.valid for each in ranked)
    at = f"At {qps:g} queries/s"
    if best.error:
        return f"No layout can run: {best.error}."
    if not best.valid:
        return f"{at} no layout meets the bounds. The nearest is {best.layout}: {best.limited_by}."
    if len(ranked) == 1:
        return f"{at} {best.layout} is predicted to be {best.limited_by}."
    return (
        f"{at} the bounds are predicted to hold for {num_valid} of {len(ranked)} layouts, "
        f"and {best.layout} has the most room."
    )


def published_for(spec: Spec, workload: Workload, num_devices: int) -> Published | None:
    """Only where the question is MLPerf's own: its model, data, precision and bounds."""
    preset = PRESETS.get(spec.model)
    if preset is None or not (workload.official or workload.name == preset.workload):
        return None
    usual = bounds_of(Spec(model=spec.model, scenario=spec.scenario))
    if bounds_of(spec) != usual or spec.ignore_eos or spec.concurrency:
        return None
    if workload.max_output_tokens != preset.max_output_tokens:
        return None
    asked = (spec.model, weights_of(spec), spec.device, num_devices, spec.scenario)
    for best in fitted().published:
        if (best.model, best.weights, best.device, best.num_devices, best.scenario) == asked:
            return Published(tokens_per_s=best.tokens_per_s, source=best.source)
    return None


def _rate(row: LayoutResult) -> str:
    return f"{row.tokens_per_s:,.0f} tokens/s ({_low(row):,.0f} to {_high(row):,.0f})"


def _against_other_kind(ranked: Sequence[LayoutResult]) -> str:
    best = ranked[0]
    rival = next((each for each in ranked if _is_aggregated(each) != _is_aggregated(best)), None)
    if rival is None:
        return ""
    name = f"the best {kind_of(parse_layout(rival.layout))} layout"
    if rival.error or (best.valid and not rival.valid):
        return f", where {name} " + (
            "misses the bounds" if rival.concurrency else "has no valid rate"
        )
    gain = best.tokens_per_s / rival.tokens_per_s - 1
    if abs(gain) < 0.0005:
        return f", the same as {name}, {rival.layout}"
    change = f"{abs(gain):.{int(gain < 0.1)}%} {'more' if gain > 0 else 'less'}"
    return f", {change} than {name}, {rival.layout}"


def _doubts(ranked: Sequence[LayoutResult], error: float) -> Iterator[str]:
    best, close = ranked[0], [each for each in ranked if each.too_close_to_call]
    if close:
        named = ", ".join(each.layout for each in close[:_MOST_NAMED])
        more = f" and {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
        is_safer = close[0].tokens_per_s > best.tokens_per_s
        yield (
            f"Too close to call against {named}{more}, within the planner's own error of "
            f"{error:.0%}{f'; {best.layout} has the best low end' * is_safer}."
        )
    if upsets := _upsets(ranked):
        leads = [
            f"{where} {rival.layout} leads, with {figure(rival):,.0f} against {figure(best):,.0f}"
            for where, (rival, figure) in upsets.items()
        ]
        yield f"The winner changes inside the range: {'; '.join(leads)}."
    if names := contenders(ranked) or tuple(each.layout for each in (best, *close)[:2] if close):
        flags = " ".join(f"--layout {name}" for name in names)
        yield f"`splitserve sweep {flags}`, with this plan's other options, settles it."
    simplest = min((best, *close), key=lambda each: complexity(parse_layout(each.layout)))
    if simplest is not best:
        yield f"The simplest of them to run is {simplest.layout}."


def _upsets(ranked: Sequence[LayoutResult]) -> dict[str, tuple[LayoutResult, Figure]]:
    """Where in the range another layout beats the first, by more than a search can tell apart."""
    best = ranked[0]
    rivals = [row for row in _distinct(ranked) if row.valid == best.valid or not row.concurrency]
    places: dict[str, Figure] = {
        "at the low end": _low,
        "in the middle": lambda row: row.tokens_per_s * (row.valid == best.valid),
        "at the high end": _high,
    }
    return {
        where: (leader, figure)
        for where, figure in places.items()
        if figure(leader := max(rivals, key=figure, default=best)) > _TIE * figure(best)
        and (best.valid or best.concurrency)
    }


def _distinct(rows: Sequence[LayoutResult]) -> list[LayoutResult]:
    """The tuned rows, without any hybrid that only ties with the split of the same workers."""
    tuned = {parse_layout(row.layout): row for row in rows if row.tuned}

    def ties(row: LayoutResult, split: LayoutResult | None) -> bool:
        if split is None or split.valid != row.valid:
            return False
        return row.tokens_per_s <= _TIE * split.tokens_per_s and _low(row) <= _TIE * _low(split)

    return [
        row
        for layout, row in tuned.items()
        if not (layout.is_hybrid and ties(row, tuned.get(as_split(layout))))
    ]


def _low(row: LayoutResult) -> float:
    return row.tokens_per_s_low or 0.0


def _high(row: LayoutResult) -> float:
    return row.tokens_per_s_high or 0.0


def _is_aggregated(result: LayoutResult) -> bool:
    return parse_layout(result.layout).prefill is None
