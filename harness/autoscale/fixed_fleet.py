"""The smallest fleet of the same workers that would hold the percentile without ever changing."""

import bisect
import dataclasses
from functools import cache
from typing import NamedTuple

import numpy as np

from harness.autoscale.attainment import (
    MOST_REQUESTS,
    attainment,
    loads_of,
    stretches_of,
)
from harness.autoscale.capacity import Capacity
from harness.autoscale.settings import Counts
from harness.autoscale.traffic import Traffic
from splitserve.config.layout import MAX_WORKERS

_PREFILL_SHARES = np.linspace(0, 0.9, 19)  # of the workers
_MOST_SCREENED = 200  # stretches
_SCREENED_SHARE = 0.25  # of the stretches: the busiest, which decide


class FixedFleet(NamedTuple):
    counts: Counts
    attainment: float  # below the percentile if no fleet within the limits holds it


def smallest_fixed(capacity: Capacity, traffic: Traffic) -> FixedFleet:
    """Capacities choose the split of each size and the first size to try. Simulation judges."""
    settings, stretches = capacity.settings, stretches_of(capacity, traffic)
    wanted, sizes = settings.bounds.percentile / 100, settings.sizes
    qps = stretches.requests / (stretches.ends - stretches.firsts) / traffic.tick_s
    busy_devices = qps * [*map(capacity.request_device_s, stretches.mixes)]
    busiest = np.argsort(-busy_devices)[: max(int(_SCREENED_SHARE * len(qps)), _MOST_SCREENED)]
    stride = -(-len(busiest) // _MOST_SCREENED)
    rows = busiest[stride // 2 :: stride]
    screened = dataclasses.replace(
        stretches,
        firsts=stretches.firsts[rows],
        ends=stretches.ends[rows],
        requests=stretches.requests[rows],
        mixes=[stretches.mixes[row] for row in rows],
    )

    @cache
    def excess(counts: Counts) -> tuple[float, float]:
        """The share of all requests beyond its capacity, and its highest load."""
        loads = loads_of(capacity, traffic, screened, np.tile(counts, (len(rows), 1)))
        beyond = stride * screened.requests @ np.maximum(1 - 1 / loads, 0)
        return float(beyond / stretches.requests.sum()), float(loads.max())

    @cache
    def best_split(num_devices: int) -> Counts:
        wholes = {
            int(share * num_devices) // (sizes.prefill or num_devices) for share in _PREFILL_SHARES
        }
        splits = (
            Counts(count, (num_devices - count * sizes.prefill) // sizes.generating)
            for count in {max(each, settings.fewest.prefill) for each in wholes}
        )
        return min((each for each in splits if each.generating > 0), key=excess)

    @cache
    def judged(counts: Counts) -> FixedFleet:
        fleets = np.tile(counts, (len(qps), 1))
        return FixedFleet(
            counts, attainment(capacity, traffic, stretches, fleets, MOST_REQUESTS / 4)
        )

    def holds(num_devices: int) -> bool:
        return judged(best_split(num_devices)).attainment >= wanted

    least = max(settings.least_devices, settings.num_devices(settings.fewest))
    # Far beyond what the busiest moment takes, more workers cannot be what is missing.
    most = min(settings.most_devices, MAX_WORKERS, least + int(4 * (busy_devices.max() + least)))
    sizes_tried = range(least, most + 1, np.gcd(*sizes))
    guess = bisect.bisect_left(
        sizes_tried, True, key=lambda each: excess(best_split(each))[0] <= 1 - wanted
    )
    # Stride away from the guess until the verdict changes, and then bisect.
    low = high = min(guess, len(sizes_tried) - 1)
    step = max(sizes_tried[high] // 25, 1)
    while high < len(sizes_tried) - 1 and not holds(sizes_tried[high]):
        low, high, step = high + 1, min(high + step, len(sizes_tried) - 1), 2 * step
    if low == high == guess:
        while low > 0 and holds(sizes_tried[max(low - step, 0)]):
            low = high = max(low - step, 0)
            step *= 2
        low = max(low - step + 1, 0)
    found = bisect.bisect_left(sizes_tried, True, low, high, key=holds)
    return judged(best_split(sizes_tried[found]))
