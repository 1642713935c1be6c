"""Which layout to prefer, given each one's range. Rows here all meet the bounds that count."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from harness.plan.search.candidates import KINDS, kind_of
from harness.results import LayoutResult
from splitserve.config.layout import parse_layout

TIE = 1.01  # the rate searches cannot tell closer figures apart


class Upset(NamedTuple):
    """A place in the range where another layout beats the preferred one."""

    where: str
    layout: str
    tokens_per_s: float
    against: float


def low_end(row: LayoutResult) -> float:
    return row.tokens_per_s_low or 0.0


def high_end(row: LayoutResult) -> float:
    return row.tokens_per_s_high or 0.0


def best_first(rows: Sequence[LayoutResult], error: float) -> list[LayoutResult]:
    """From rows in order of rate. Among those too close to call, the best low end goes first.

    A split or a hybrid is more to run than a layout of a simpler kind. To be preferred to one, it
    must serve more, or have a low end that is better by more than the planner's error.
    """
    least = (1 - error) * rows[0].tokens_per_s if rows else 0.0
    close = [row for row in rows if row.tokens_per_s >= least]
    tuned = [row for row in close if row.tuned]

    def yields(row: LayoutResult, other: LayoutResult) -> bool:
        serves_more = row.tokens_per_s > TIE * other.tokens_per_s
        is_safer = low_end(row) > (1 + error) * low_end(other)
        return _kind(row) > _kind(other) and not (serves_more or is_safer)

    worthwhile = (row for row in tuned if not any(yields(row, other) for other in tuned))
    best = max(worthwhile, key=low_end, default=None)
    if best is None:
        return list(rows)
    others = (structs.replace(row, too_close_to_call=True) for row in close if row is not best)
    return [best, *others, *rows[len(close) :]]


def upsets(ranked: Sequence[LayoutResult]) -> list[Upset]:
    figures: dict[str, Callable[[LayoutResult], float]] = {
        "at the low end": low_end,
        "in the middle": lambda row: row.tokens_per_s,
        "at the high end": high_end,
    }
    found = []
    for where, figure in figures.items():
        leader = max(_distinct(ranked), key=figure, default=None)
        if leader and figure(leader) > TIE * figure(ranked[0]):
            found.append(Upset(where, leader.layout, figure(leader), figure(ranked[0])))
    return found


def unsettled_rival(ranked: Sequence[LayoutResult]) -> LayoutResult | None:
    """The best layout that answers "split or not" the other way, if it is within the error.

    The two kinds run different steps, so the plan can err on one and not on the other. It is
    therefore enough that either one's range reaches the other's prediction.
    """
    best = ranked[0]
    others = (row for row in _distinct(ranked) if is_aggregated(row) != is_aggregated(best))
    rival = next(others, None)
    if rival and (rival.tokens_per_s > low_end(best) or high_end(rival) > best.tokens_per_s):
        return rival
    return None


def contenders(ranked: Sequence[LayoutResult]) -> tuple[str, ...]:
    """The first layout and those that could beat it within the range; nothing if none could."""
    names = [each.layout for each in (*upsets(ranked), unsettled_rival(ranked)) if each]
    return tuple(dict.fromkeys((ranked[0].layout, *names))) if names else ()


def is_aggregated(row: LayoutResult) -> bool:
    return parse_layout(row.layout).prefill is None


def _kind(row: LayoutResult) -> int:
    return KINDS.index(kind_of(parse_layout(row.layout)))


def _distinct(rows: Sequence[LayoutResult]) -> list[LayoutResult]:
    """The tuned rows, without any hybrid that only ties with a simpler layout."""
    tuned = [row for row in rows if row.tuned]
    simpler = [row for row in tuned if not parse_layout(row.layout).is_hybrid]

    def ties(hybrid: LayoutResult, other: LayoutResult) -> bool:
        pairs = ((hybrid.tokens_per_s, other.tokens_per_s), (low_end(hybrid), low_end(other)))
        return all(theirs / TIE <= ours <= TIE * theirs for ours, theirs in pairs)

    return [row for row in tuned if row in simpler or not any(ties(row, one) for one in simpler)]
