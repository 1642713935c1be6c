"""The runs of a `bench` as a table, and as curves against the load."""

import math
from collections.abc import Callable, Sequence

from harness.mlperf.records import Performance
from harness.mlperf.verdict import Trial
from harness.models import bounds_of
from harness.report.axis import linear_axis
from harness.report.chart import Chart, Mark, Rule, Series, by_load, offered_load
from harness.report.latency import hit_rate_charts, latency_axis
from harness.report.page import environment
from harness.report.summary import conditions_of, given_keys
from harness.report.wording import duration, load, number, without_folders

_METRICS = {"ttft": "TTFT", "tpot": "TPOT", "latency": "whole"}
_STATISTICS = {"median": "p50", "p90": "p90", "p99": "p99"}
_STYLES = {"median": "aggregated", "p90": "split", "p99": "spare-0"}
_CHART_TITLES = {
    "ttft": "Time to first token, ms",
    "tpot": "Time per output token, ms",
    "latency": "Time for the whole answer, ms",
}

Value = Callable[[Trial], float | None]


def trial_table(trials: Sequence[Trial], *, full_titles: bool = False) -> list[list[str]]:
    """A header and a row for each run. A column that no run has a figure for is left out."""
    columns: dict[str, Value] = {
        "sessions": lambda each: each.sessions,
        "in flight": lambda each: each.concurrency,
        "queries/s": lambda each: each.qps,
        "goodput": lambda each: each.goodput_qps,
        "refused": lambda each: each.num_refused or None,
        "% cached": lambda each: 100 * each.cache_hit_rate if each.cache_hit_rate else None,
        "% from host": lambda each: 100 * each.host_hit_rate if each.host_hit_rate else None,
        "tokens/s": lambda each: each.tokens_per_s if each.has_figures else None,
    }
    titled = [*columns.items()] + [
        (f"{title} {short}" if full_titles or short == "p50" else short, _latency(metric, name))
        for metric, title in _METRICS.items()
        for name, short in _STATISTICS.items()
    ]
    shown = [(title, of) for title, of in titled if any(of(each) is not None for each in trials)]
    rows = ([each.outcome, *(number(of(each)) for _, of in shown)] for each in by_load(trials))
    return [["outcome", *(title for title, _ in shown)], *rows]


def render_bench_page(result: Performance) -> str:
    spec = result.spec
    return (
        environment()
        .get_template("bench.html")
        .render(
            result=result,
            title=without_folders(spec.model),
            conditions=conditions_of(spec, bounds_of(spec), has_sessions=bool(result.sessions)),
            table=trial_table(result.trials, full_titles=True),
            charts=_charts(result),
            given_keys=given_keys(spec),
        )
    )


def _latency(metric: str, statistic: str) -> Value:
    return lambda each: getattr(each, f"{metric}_{statistic}_ms") if each.has_figures else None


def _charts(result: Performance) -> list[Chart]:
    trials = [each for each in by_load(result.trials) if each.has_figures]
    if len(trials) < 2 or result.spec.scenario == "offline":
        return []
    bounds = bounds_of(result.spec)
    x_title = "requests in flight" if result.concurrency else "queries/s offered"
    x_title = "sessions" if trials[0].sessions else x_title

    def line(name: str, style: str, y: Value, x: Value = offered_load) -> Series:
        marks = [
            Mark(left, top, f"{name} {load(each)}: {number(top)}, {each.outcome}", each.valid)
            for each in trials
            if (left := x(each)) and (top := y(each)) is not None and top < math.inf
        ]
        return Series(name, style, marks)

    def chart(title: str, lines: list[Series], x_title: str, rules: list[Rule]) -> Chart | None:
        marks = [mark for each in lines for mark in each.marks]
        if not marks:
            return None
        y = linear_axis(1.08 * max(mark.y for mark in marks))
        return Chart(
            title=title,
            x_title=x_title,
            x=linear_axis(max(mark.x for mark in marks), whole="/s" not in x_title),
            y=latency_axis(lines, rules[0].value) if rules else y,
            series=lines,
            rules=rules,
            bases=[result.basis],
        )

    tokens = line("tokens/s", "hybrid", lambda t: t.tokens_per_s, lambda t: t.tokens_per_s_per_user)
    goodput = line("goodput", "hybrid", lambda each: each.goodput_qps)
    charts = [
        chart("Tokens/s", [tokens], "tokens/s a user", []),
        chart("Goodput, queries/s within both bounds", [goodput], x_title, []),
    ]
    for metric, title in _CHART_TITLES.items():
        lines = [line(_STATISTICS[s], style, _latency(metric, s)) for s, style in _STYLES.items()]
        bound_ms = {"ttft": bounds.ttft_ms, "tpot": bounds.tpot_ms}.get(metric)
        rules = [Rule(bound_ms, f"bound: {duration(bound_ms)}", "bound")] if bound_ms else []
        charts.append(chart(title, lines, x_title, rules))
    drawn = [each for each in charts if each]
    return [*hit_rate_charts([("The run", "hybrid", trials)], drawn[-1]), *drawn] if drawn else []
