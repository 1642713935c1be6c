"""What a line chart draws, in the data's own units."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from harness.report.axis import Axis
from harness.results import LoadPoint
from splitserve.config.deployment import Basis

Point = TypeVar("Point", bound=LoadPoint)


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    tip: str
    valid: bool = True
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # a class of the style sheet
    marks: list[Mark]  # from left to right


@dataclass(frozen=True)
class Rule:
    """A level to compare with: a bound, the baseline or the published result."""

    value: float
    label: str
    style: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    series: list[Series]
    rules: list[Rule]
    bases: list[Basis]
    has_dots: bool = True


def offered_load(point: LoadPoint) -> float:
    """The open sessions, or the requests in flight of a closed loop; otherwise the rate."""
    return point.sessions or point.concurrency or point.qps


def by_load(points: Iterable[Point]) -> list[Point]:
    return sorted(points, key=offered_load)
