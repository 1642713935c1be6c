"""Latency against load, with the bounds drawn in."""

import math
from collections.abc import Sequence
from typing import Literal

from harness.report.axis import Axis, linear_axis, log_axis
from harness.report.chart import Chart, Mark, Rule, Series, by_load, offered_load
from harness.report.entries import Entry, bases_of, leaders
from harness.report.wording import duration, load
from harness.results import LoadPoint
from splitserve.config.deployment import Bounds

Metric = Literal["ttft", "tpot"]

_MOST_SERIES = 4
_METRICS: dict[Metric, str] = {"ttft": "Time to first token", "tpot": "Time per output token"}
_LOG_SPAN = 25  # from the least latency to the greatest, beyond which the axis is logarithmic
_SHOWN_BOUNDS = 3  # an overloaded run's latency has no ceiling, and would flatten the others


def latency_ms(point: LoadPoint, metric: Metric, bounds: Bounds) -> float | None:
    """The latency at the percentile that the bounds apply to."""
    at_percentile: float | None = getattr(point, f"{metric}_at_percentile_ms")
    if at_percentile is None and bounds.percentile == 99:
        return point.ttft_p99_ms if metric == "ttft" else point.tpot_p99_ms
    return at_percentile


def latency_charts(entries: Sequence[Entry], bounds: Bounds) -> list[Chart]:
    """One chart a metric, of the same layouts in the same colours."""
    drawn = [each for each in entries if any(_marks(each, m, bounds) for m in _METRICS)]
    curves = [each for each in drawn if each.is_best or len(each.result.points) > 1]
    shown = leaders(curves if len(curves) > 1 else drawn, _MOST_SERIES)  # a lone point says little
    is_closed_loop = any(each.result.concurrency for each in shown)
    charts = []
    for metric, title in _METRICS.items():
        series = [
            Series(each.name, style, _marks(each, metric, bounds))
            for each, style in zip(shown, _styles(shown), strict=True)
        ]
        if rates := [mark.x for each in series for mark in each.marks]:
            bound_ms = bounds.ttft_ms if metric == "ttft" else bounds.tpot_ms
            chart = Chart(
                title=f"{title}, p{bounds.percentile:g}, ms",
                x_title="requests in flight, log scale" if is_closed_loop else "queries/s offered",
                x=log_axis(min(rates), max(rates))
                if is_closed_loop
                else linear_axis(max(rates), least=min(rates) if _is_narrow(rates) else 0),
                y=latency_axis(series, bound_ms),
                series=series,
                rules=[Rule(bound_ms, f"bound: {duration(bound_ms)}", "bound")],
                bases=bases_of(shown),
            )
            charts.append(chart)
    return charts


def _styles(entries: Sequence[Entry]) -> list[str]:
    """The first of each kind has that kind's colour, as in the other figures."""
    spare = (f"spare-{number}" for number in range(_MOST_SERIES))
    styles: list[str] = []
    for each in entries:
        styles.append(next(spare) if each.kind in styles else each.kind)
    return styles


def _marks(entry: Entry, metric: Metric, bounds: Bounds) -> list[Mark]:
    marks = []
    for point in by_load(entry.result.points or [entry.result]):
        value = latency_ms(point, metric, bounds)
        if value is not None and 0 < value < math.inf and 0 < point.qps < math.inf:
            tip = (
                f"{entry.name} {load(point)}: {duration(value)}, "
                f"{'valid' if point.valid else 'not valid'} ({entry.result.basis})"
            )
            marks.append(Mark(offered_load(point), value, tip, point.valid))
    return marks


def _is_narrow(rates: list[float]) -> bool:
    """A search tries rates close together, which an axis from zero would crowd."""
    return max(rates) / 2 < min(rates) < 0.99 * max(rates)


def latency_axis(series: list[Series], bound_ms: float) -> Axis:
    """It holds the bound, and at least each layout's quickest run."""
    latencies = [[max(mark.y, 1e-3) for mark in each.marks] for each in series if each.marks]
    ceiling = max(_SHOWN_BOUNDS * bound_ms, *map(min, latencies))
    greatest = max(1.15 * bound_ms, min(ceiling, max(map(max, latencies))))
    least = min(bound_ms, *map(min, latencies))
    return log_axis(least, greatest) if greatest > _LOG_SPAN * least else linear_axis(greatest)
