"""Requests that share a timestamp, because the trace's clock is coarse."""

import numpy as np

from harness.workload.workload import Seconds

# Fewer ties than this are chance, and do no harm.
_FEWEST_TIED, _LEAST_TIED_SHARE = 32, 0.1


def spread_ties(arrivals_s: Seconds, notes: list[str]) -> Seconds:
    """Scatter them over one tick of that clock. Stretching the clock would never part them.

    The times ascend from 0, and are not all the same.
    """
    times_s, counts = np.unique(arrivals_s, return_counts=True)
    is_tied = np.repeat(counts > 1, counts)
    if is_tied.sum() < max(_FEWEST_TIED, _LEAST_TIED_SHARE * len(is_tied)):
        return arrivals_s
    tick_s = float(np.diff(times_s).min())
    offsets_s = np.random.default_rng(0).uniform(0, tick_s, len(arrivals_s))
    spread_s = np.sort(arrivals_s + is_tied * offsets_s)
    notes.append(
        f"{is_tied.sum():,} of {len(is_tied):,} requests share their time with others, up to "
        f"{counts.max():,} at once. Each such burst is spread over one tick of the trace's clock, "
        f"{tick_s:.3g} s."
    )
    from_zero_s: Seconds = spread_s - spread_s[0]
    return from_zero_s
