"""A plan's answer, in a sentence or two."""

from collections.abc import Sequence

from harness.models import PRESETS, bounds_of, weights_of
from harness.plan.costs.fitted import fitted
from harness.plan.search.candidates import KINDS, kind_of
from harness.results import LayoutResult, Published
from harness.workload.workload import Workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

_MOST_NAMED = 3


def verdict(ranked: Sequence[LayoutResult], error: float) -> str:
    best = ranked[0]
    if best.error:
        return f"No layout can run: {best.error}."
    if not best.valid:
        return f"No layout meets the bounds. The nearest is {best.layout}: {best.limited_by}."
    answer = f"{best.layout} is predicted to serve {best.tokens_per_s:,.0f} tokens/s"
    is_aggregated = _is_aggregated(best)
    rival = next((each for each in ranked if _is_aggregated(each) != is_aggregated), None)
    if rival is not None:
        name = f"the best {kind_of(parse_layout(rival.layout))} layout"
        if rival.valid:
            gain = best.tokens_per_s / rival.tokens_per_s - 1
            answer += f", {gain:.{int(gain < 0.1)}%} more than {name}, {rival.layout}"
        else:
            answer += f", where {name} has no valid rate"
    close = [each.layout for each in ranked if each.too_close_to_call]
    if not close:
        return f"{answer}."
    more = f" and {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
    simplest = min((best.layout, *close), key=_complexity)
    return (
        f"{answer}. Too close to call against {', '.join(close[:_MOST_NAMED])}{more}, within the "
        f"planner's own error of {error:.0%}: `splitserve sweep` can settle it."
        + f" The simplest of them to run is {simplest}."
        * (simplest != best.layout)
    )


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
    if bounds_of(spec) != usual or spec.ignore_eos:
        return None
    if workload.max_output_tokens != preset.max_output_tokens:
        return None
    asked = (spec.model, weights_of(spec), spec.device, num_devices, spec.scenario)
    for best in fitted().published:
        if (best.model, best.weights, best.device, best.num_devices, best.scenario) == asked:
            return Published(tokens_per_s=best.tokens_per_s, source=best.source)
    return None


def _complexity(name: str) -> tuple[int, int]:
    layout = parse_layout(name)
    return KINDS.index(kind_of(layout)), max(pool.tp for pool in layout.pools)


def _is_aggregated(result: LayoutResult) -> bool:
    return parse_layout(result.layout).prefill is None
