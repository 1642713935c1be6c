"""A chart's axis: round ticks, and where a value falls between its ends."""

import math
from dataclasses import dataclass

_MOST_STEPS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]
    is_log: bool = False

    def percent(self, value: float) -> float:
        """How far along `value` is; one that is out of range is put at the end."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            return round(100 * math.log(value / self.low) / math.log(self.high / self.low), 2)
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def linear_axis(greatest: float, *, least: float = 0, whole: bool = False) -> Axis:
    """From a round number at or below `least` to one at or above `greatest`."""
    greatest = greatest if greatest - least > 1e-9 * max(1, greatest) else 2 * least + 1
    power = 10.0 ** math.floor(math.log10((greatest - least) / _MOST_STEPS))
    step = next(power * m for m in (1, 2, 5, 10) if power * m * _MOST_STEPS >= greatest - least)
    step = max(step, 1) if whole else step
    first, last = math.floor(least / step), math.ceil(greatest / step)
    return Axis(first * step, last * step, tuple(n * step for n in range(first, last + 1)))


def log_axis(least: float, greatest: float) -> Axis:
    first, last = math.floor(math.log10(least)), math.ceil(math.log10(greatest))
    multiples = (1, 3) if last - first <= 4 else (1,)
    rounds = [m * 10.0**power for power in range(first - 1, last + 2) for m in multiples]
    low = max(value for value in rounds if value <= least)
    high = min(value for value in rounds if value >= greatest and value > low)
    ticks = [value for value in rounds if low <= value <= high]
    return Axis(low, high, tuple(ticks[:: math.ceil(len(ticks) / 8)]), is_log=True)
