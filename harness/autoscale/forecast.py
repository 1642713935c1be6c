"""What the traffic is now, and how much of it there may be once a new worker serves. Pure."""

import math
from collections import deque
from collections.abc import Callable

_CHANGE_SIGMAS = 5.0  # tests are made at every tick, and steady traffic must pass them for hours
_WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # in ticks
_ENOUGH_REQUESTS = 10_000  # for a mean within 1%
_LONGEST_S = 900.0
_MEMORY_LEADS = 30  # over which a forecast's error is forgotten
_LARGEST_ERROR = 0.3  # so that one step does not keep the fleet large for long


class RecentMean:
    """A total over a weight, since that last changed by more than chance allows.

    A fixed window would either be slow to see a step, or jitter on light traffic.
    """

    def __init__(self, tick_s: float, variance: Callable[[float], float], first: float) -> None:
        """`variance` is that of one unit of weight, given the mean."""
        self.mean, self.error = first, 0.0  # the standard error, as a share of the mean
        self._variance = variance
        # Running totals: the amount, the weight and the requests.
        self._totals = deque([(0.0, 0.0, 0)], maxlen=math.ceil(_LONGEST_S / tick_s))

    def add(self, amount: float, weight: float, num_requests: int) -> None:
        totals = self._totals
        amount, weight = totals[-1][0] + amount, totals[-1][1] + weight
        num_requests += totals[-1][2]
        totals.append((amount, weight, num_requests))
        while num_requests - totals[1][2] >= _ENOUGH_REQUESTS:
            totals.popleft()
        for _ in range(len(totals) - 1 - self._ticks_since_change()):
            totals.popleft()
        if weight := weight - totals[0][1]:
            self.mean = (amount - totals[0][0]) / weight
            self.error = math.sqrt(self._variance(self.mean) / weight) / (self.mean or 1)

    def _ticks_since_change(self) -> int:
        totals = self._totals
        first, last = totals[0], totals[-1]
        best, most = len(totals) - 1, _CHANGE_SIGMAS**2
        for ticks in _WINDOWS:
            if ticks >= len(totals) - 1:
                break
            amount, weight, _ = totals[-1 - ticks]
            before, since = weight - first[1], last[1] - weight
            if before and since:
                old, new = (amount - first[0]) / before, (last[0] - amount) / since
                variance = self._variance((old + new) / 2) * (1 / before + 1 / since)
                if (new - old) ** 2 > most * variance:
                    best, most = ticks, (new - old) ** 2 / variance
        return best


class Forecast:
    """Of a load `lead_s` ahead: its trend, and as much again as recent forecasts fell short."""

    def __init__(self, tick_s: float, lead_s: float) -> None:
        self._half = max(round(lead_s / tick_s / 2), 1)
        self._past: deque[tuple[float, float]] = deque(maxlen=2 * self._half + 1)
        self._fading = tick_s / (_MEMORY_LEADS * lead_s)
        self._mean_square = 0.0

    def ahead(self, load: float) -> float:
        """Called once a tick, with the load as it is."""
        past, rise = self._past, 0.0
        if len(past) == past.maxlen:
            (early, expected), middle = past[1], past[-self._half][0]
            # A step shows in only one half, and does not go on.
            rise = 2 * max(min(middle - early, load - middle), 0)
            shortfall = min(max(load / expected - 1, 0), _LARGEST_ERROR) if expected else 0
            self._mean_square += self._fading * (shortfall**2 - self._mean_square)
        past.append((load, load + rise))
        return (load + rise) * (1 + math.sqrt(self._mean_square))
