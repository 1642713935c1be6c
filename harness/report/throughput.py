"""Tokens/s by split: the curve over the prefill pool's size, and the ranking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.report.axis import Axis, linear_axis
from harness.report.chart import Chart, Mark, Rule, Series
from harness.report.entries import KINDS, Entry, bases_of, best_of, leaders
from harness.report.wording import number
from harness.results import Published

_MOST_BARS = 10
_FEWEST_SIZES = 3  # of the prefill pool, for a curve to show a shape


@dataclass(frozen=True)
class Ranking:
    entries: list[Entry]
    axis: Axis
    rules: list[Rule]


def reference_rules(entries: Sequence[Entry], published: Published | None) -> list[Rule]:
    rules = []
    if baseline := best_of(entries, "aggregated"):
        result = baseline.result
        label = f"Aggregated baseline, {baseline.name}: {number(result.tokens_per_s)}"
        rules.append(Rule(result.tokens_per_s, f"{label} ({result.basis})", "baseline"))
    if published:
        label = f"Published MLPerf result: {number(published.tokens_per_s)} (measured)"
        rules.append(Rule(published.tokens_per_s, label, "published"))
    return rules


def ranking(entries: Sequence[Entry], rules: list[Rule]) -> Ranking | None:
    shown = leaders(entries, _MOST_BARS)
    rates = [each.result.tokens_per_s for each in shown if _is_drawable(each)]
    if not rates:
        return None
    rates += [high for each in shown if (high := each.result.tokens_per_s_high) and high < math.inf]
    return Ranking(shown, Axis(0, max(rates + [rule.value for rule in rules]), ()), rules)


def split_curve(entries: Sequence[Entry], rules: list[Rule]) -> Chart | None:
    """Of each kind, the best valid layout for each number of devices that only prefill."""
    best: dict[tuple[str, int], Entry] = {}
    for each in entries:
        if each.has_rate and _is_drawable(each):
            prefill = each.layout.prefill
            best.setdefault((each.kind, prefill.num_devices if prefill else 0), each)
    sizes = {size for _, size in best}
    if len(sizes) < _FEWEST_SIZES:
        return None
    series = [
        Series(kind, kind, marks)
        for kind in KINDS
        if (marks := [_mark(n, best[kind, n]) for n in sorted(sizes) if (kind, n) in best])
    ]
    rates = [each.result.tokens_per_s for each in best.values()] + [rule.value for rule in rules]
    ticks = linear_axis(max(sizes), whole=True).ticks if max(sizes) > 8 else range(max(sizes) + 1)
    margin = max(sizes) / 16
    return Chart(
        title="Tokens/s",
        x_title="devices that only prefill",
        x=Axis(-margin, max(sizes) + margin, tuple(tick for tick in ticks if tick <= max(sizes))),
        y=linear_axis(1.08 * max(rates)),
        series=series,
        rules=rules,
        bases=bases_of(best.values()),
    )


def _is_drawable(entry: Entry) -> bool:
    return 0 < entry.result.tokens_per_s < math.inf


def _mark(size: int, entry: Entry) -> Mark:
    result = entry.result
    tip = f"{entry.name}: {number(result.tokens_per_s)} tokens/s ({result.basis})"
    return Mark(size, result.tokens_per_s, tip, label=entry.name if entry.is_best else "")
