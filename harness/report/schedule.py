"""A preview of autoscaling: the load and the fleet over time, and each offer's cost."""

import math

import numpy as np

from harness.report.axis import linear_axis
from harness.report.chart import Chart, Mark, Rule, Series
from harness.report.page import environment
from harness.report.summary import conditions_of, given_keys
from harness.report.wording import money, number, without_folders
from harness.results import Offer, Results, Sizing
from splitserve.config.layout import parse_layout

_MOST_STEPS_LISTED = 200
_UNITS_S = {"days": 86400, "hours": 3600, "minutes": 60}


def share(fraction: float) -> str:
    """Rounded down, so that a miss never reads as a pass."""
    return f"{math.floor(1e4 * fraction + 1e-6) / 100:g}%"


def clock_time(time_s: float) -> str:
    minutes, seconds = divmod(round(time_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def time_span(duration_s: float) -> str:
    unit = _unit_of(duration_s)
    return f"{duration_s / _UNITS_S[unit]:.3g} {unit}"


def offer_columns(sizing: Sizing) -> dict[str, list[str]]:
    """For the page and the terminal."""
    titles = ["GPU-hours", "cost", "within bounds", "fixed fleet", "its GPU-hours", "its cost"]

    def cells(offer: Offer) -> list[str]:
        if offer.attainment is None:
            return [""] * len(titles)
        fixed = ["none holds", "", ""]
        if hours := offer.fixed_gpu_hours:
            fixed = [str(offer.layout), number(hours), money(hours * offer.price)]
        return [number(offer.gpu_hours), money(offer.cost), share(offer.attainment), *fixed]

    figures = map(list, zip(*map(cells, sizing.offers), strict=True))
    return {
        "device": [each.device for each in sizing.offers],
        **dict(zip(titles, figures, strict=True)),
        "why none": [each.error or "" for each in sizing.offers],
    }


def render_schedule_page(results: Results, sizing: Sizing) -> str:
    steps = sizing.offers[0].schedule
    return (
        environment()
        .get_template("schedule.html")
        .render(
            title=f"Autoscaling {without_folders(results.spec.model)}",
            conditions=conditions_of(results.spec, results.bounds, has_sessions=False),
            sizing=sizing,
            charts=_charts(sizing),
            columns={title: cells for title, cells in offer_columns(sizing).items() if any(cells)},
            steps=[(clock_time(step.start_s), step) for step in steps[:_MOST_STEPS_LISTED]],
            given_keys=given_keys(results.spec),
        )
    )


def _unit_of(duration_s: float) -> str:
    return next((name for name, unit_s in _UNITS_S.items() if duration_s >= 2 * unit_s), "minutes")


def _charts(sizing: Sizing) -> list[Chart]:
    offer, end_s = sizing.offers[0], sizing.duration_s or 0
    unit = _unit_of(end_s)

    def stairs(name: str, style: str, levels: list[tuple[float, float]]) -> Series:
        times = np.array([*(time_s for time_s, _ in levels), end_s]) / _UNITS_S[unit]
        corners = ((times[i + side], y) for i, (_, y) in enumerate(levels) for side in (0, 1))
        return Series(name, style, [Mark(float(x), y, "") for x, y in corners])

    def chart(title: str, lines: list[Series], rules: list[Rule]) -> Chart:
        top = max(*(mark.y for mark in lines[0].marks), *(rule.value for rule in rules))
        return Chart(
            title=title,
            x_title=unit,
            x=linear_axis(end_s / _UNITS_S[unit]),
            y=linear_axis(1.05 * top, whole=bool(rules)),
            series=lines,
            rules=rules,
            bases=[sizing.basis],
            has_dots=False,
        )

    fleet = [stairs("all workers", "hybrid", [(s.start_s, s.devices) for s in offer.schedule])]
    pools = [(step.start_s, parse_layout(step.layout).prefill) for step in offer.schedule]
    if any(pool for _, pool in pools):
        levels = [(time_s, float(pool.num_devices if pool else 0)) for time_s, pool in pools]
        fleet.append(stairs("prefill workers", "prefill", levels))
    holds = offer.devices and offer.fixed_gpu_hours
    rules = [Rule(offer.devices or 0, f"the fixed fleet, {offer.layout}", "baseline")] * bool(holds)
    return [
        chart("Requests a second", [stairs("load", "split", list(sizing.load))], []),
        chart(f"Devices of {offer.device}", fleet, rules),
    ]
