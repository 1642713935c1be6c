"""Tokens/s a device against tokens/s a user: the Pareto frontier of each kind of layout."""

import math
from collections.abc import Iterable, Iterator, Sequence

from harness.report.axis import linear_axis
from harness.report.chart import Chart, Mark, Series
from harness.report.entries import KINDS, Entry, bases_of
from harness.report.wording import duration, load, number


def tradeoff_chart(entries: Sequence[Entry], device_word: str) -> Chart | None:
    series = [
        Series(kind, kind, marks)
        for kind in KINDS
        if (marks := frontier(m for each in entries if each.kind == kind for m in _marks(each)))
    ]
    marks = [mark for each in series for mark in each.marks]
    if len(marks) < 2:
        return None
    return Chart(
        title=f"Tokens/s a {device_word}",
        x_title="tokens/s a user",
        x=linear_axis(max(mark.x for mark in marks)),
        y=linear_axis(1.08 * max(mark.y for mark in marks)),
        series=series,
        rules=[],
        bases=bases_of(each for each in entries if any(_marks(each))),
    )


def frontier(marks: Iterable[Mark]) -> list[Mark]:
    """The marks that no other beats on both axes, from left to right."""
    kept: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (-mark.x, -mark.y)):
        if not kept or mark.y > kept[-1].y:
            kept.append(mark)
    return kept[::-1]


def _marks(entry: Entry) -> Iterator[Mark]:
    """A rate that is too high has a growing queue, so its figures are no operating point."""
    result = entry.result
    for point in result.points or [result]:
        per_user, per_device = point.tokens_per_s_per_user, point.tokens_per_s
        per_device /= entry.layout.num_devices
        if not (per_user and 0 < per_user * per_device < math.inf):
            continue
        if point.valid or point.concurrency:
            tip = (
                f"{entry.name} {load(point)}: {number(per_device)} tokens/s a device, "
                f"{number(per_user)} a user, median TTFT {duration(point.ttft_median_ms)} "
                f"({result.basis})"
            )
            is_result = entry.is_best and point.tokens_per_s == result.tokens_per_s
            yield Mark(per_user, per_device, tip, point.valid, entry.name if is_result else "")
