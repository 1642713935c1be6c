"""The clock that a budget runs on, and the times by which a search must end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic


class OutOfTime(Exception):
    """The budget ended in the middle of a start-up or a trial, which is dropped."""


class BudgetClock:
    """Seconds spent since it was made. Start-ups count only while `counts_startups`."""

    def __init__(self) -> None:
        self.counts_startups = True
        self._zero_s = monotonic()
        self._stopped_at_s: float | None = None

    def now_s(self) -> float:
        return monotonic() - self._zero_s if self._stopped_at_s is None else self._stopped_at_s

    @contextmanager
    def startup(self) -> Iterator[None]:
        self._stopped_at_s = None if self.counts_startups else self.now_s()
        try:
            yield
        finally:
            self._zero_s, self._stopped_at_s = monotonic() - self.now_s(), None


@dataclass(frozen=True)
class Deadline:
    clock: BudgetClock = field(default_factory=BudgetClock)
    soft_s: float = math.inf  # no trial is begun that would end later
    extended_s: float = math.inf  # takes the place of `soft_s` until there is a result
    hard_s: float = math.inf  # whatever is running then is stopped

    def left_s(self, *, has_result: bool) -> float:
        return (self.soft_s if has_result else self.extended_s) - self.clock.now_s()

    def check(self) -> None:
        if self.clock.now_s() > self.hard_s:
            raise OutOfTime
