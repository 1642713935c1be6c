"""Latency against load, with the bounds drawn in, and the hit rates that explain it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
_HIT_RATES = {
    "cache_hit_rate": "Prompt tokens found in a cache, %",
    "host_hit_rate": "Prompt tokens loaded from host memory, %",
}
_LOG_SPAN = 25  # from the least latency to the greatest, beyond which the axis is logarithmic
_SHOWN_BOUNDS = 3  # an overloaded run's latency has no ceiling, and would flatten the others


def latency_ms(point: LoadPoint, metric: Metric, bounds: Bounds) -> float | None:
    """The latency at the percentile that the bounds apply to."""
    at_percentile: float | None = getattr(point, f"{metric}_at_percentile_ms")
    if at_percentile is None and bounds.percentile == 99:
        return point.ttft_p99_ms if metric == "ttft" else point.tpot_p99_ms
    return at_percentile


def latency_charts(entries: Sequence[Entry], bounds: Bounds) -> list[Chart]:
    """One chart a metric, of the same layouts in the same colours. Sessions also get hit rates."""
    drawn = [each for each in entries if any(_marks(each, m, bounds) for m in _METRICS)]
    curves = [each for each in drawn if each.is_best or len(each.result.points) > 1]
    shown = leaders(curves if len(curves) > 1 else drawn, _MOST_SERIES)  # a lone point says little
    styled = list(zip(shown, _styles(shown), strict=True))
    points = [point for each in shown for point in _points(each)]
    charts = []
    for metric, title in _METRICS.items():
        series = [Series(each.name, style, _marks(each, metric, bounds)) for each, style in styled]
        if loads := [mark.x for each in series for mark in each.marks]:
            bound_ms = bounds.ttft_ms if metric == "ttft" else bounds.tpot_ms
            x_title, x = _load_axis(points, loads)
            chart = Chart(
                title=f"{title}, p{bounds.percentile:g}, ms",
                x_title=x_title,
                x=x,
                y=latency_axis(series, bound_ms),
                series=series,
                rules=[Rule(bound_ms, f"bound: {duration(bound_ms)}", "bound")],
                bases=bases_of(shown),
            )
            charts.append(chart)
    if not charts:
        return []
    lines = [(each.name, style, _points(each)) for each, style in styled]
    hits = hit_rate_charts(lines, charts[0])
    return [*hits[:1], charts[0], *hits[1:], *charts[1:]]  # the cliff's two sides make one row


def hit_rate_charts(
    lines: Sequence[tuple[str, str, Sequence[LoadPoint]]], like: Chart
) -> list[Chart]:
    """Of runs of sessions, on the same axis of load. A line has a name, a style and its runs."""
    charts = []
    for field, title in _HIT_RATES.items():
        series = [
            Series(name, style, [*_hit_marks(name, points, field)]) for name, style, points in lines
        ]
        if any(mark.y for each in series for mark in each.marks):
            charts.append(replace(like, title=title, y=linear_axis(100), series=series, rules=[]))
    return charts


def _hit_marks(name: str, points: Sequence[LoadPoint], field: str) -> Iterator[Mark]:
    for point in points:
        if point.sessions and (share := getattr(point, field)) is not None:
            yield Mark(
                point.sessions, 100 * share, f"{name} {load(point)}: {share:.1%}", point.valid
            )


def _load_axis(points: Sequence[LoadPoint], loads: list[float]) -> tuple[str, Axis]:
    if any(point.concurrency for point in points):
        return "requests in flight, log scale", log_axis(min(loads), max(loads))
    if any(point.sessions for point in points):
        return "sessions", linear_axis(max(loads), whole=True)
    least = min(loads) if _is_narrow(loads) else 0
    return "queries/s offered", linear_axis(max(loads), least=least)


def _points(entry: Entry) -> list[LoadPoint]:
    return by_load(entry.result.points or [entry.result])


def _styles(entries: Sequence[Entry]) -> list[str]:
    """The first of each kind has that kind's colour, as in the other figures."""
    spare = (f"spare-{number}" for number in range(_MOST_SERIES))
    styles: list[str] = []
    for each in entries:
        styles.append(next(spare) if each.kind in styles else each.kind)
    return styles


def _marks(entry: Entry, metric: Metric, bounds: Bounds) -> list[Mark]:
    marks = []
    for point in _points(entry):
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
