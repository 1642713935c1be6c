"""The part of a trace that a run replays."""

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator.run import Queries
from harness.workload.arrivals import arrival_times
from harness.workload.workload import Workload


def trace_queries(workload: Workload, count: int) -> Queries:
    """The first `count` queries of the trace, which repeats, at a mean of one a second."""
    return Queries(
        1000 * arrival_times(workload, 1.0, count),
        np.resize(workload.prompt_lens.astype(np.int32), count),
        np.resize(workload.output_lens.astype(np.int32), count),
    )


def busiest_queries(workload: Workload, count: int) -> Queries:
    """`count` rows of a longer trace: its busiest stretch for prompts, and that for answers.

    They keep the pace that they have when the whole trace runs at one query a second.
    """
    whole = trace_queries(workload, len(workload))
    gaps_ms = np.diff(whole.arrivals_ms, prepend=0.0)
    size = count // 2
    first, second = sorted(
        _busiest_start(lens, gaps_ms, size) for lens in (whole.prompt_lens, whole.output_lens)
    )
    if second - first >= size:
        rows = np.r_[first : first + size, second : second + count - size]
    else:  # one stretch holds both
        start = min(max((first + second + size - count) // 2, 0), len(workload) - count)
        rows = np.arange(start, start + count)
    rows = np.minimum(rows, len(workload) - 1)
    arrivals_ms = np.cumsum(gaps_ms[rows]) - gaps_ms[rows[0]]
    return Queries(arrivals_ms, whole.prompt_lens[rows], whole.output_lens[rows])


def _busiest_start(lens: NDArray[np.int32], gaps_ms: NDArray[np.float64], size: int) -> int:
    """The first of the `size` successive rows that have the most tokens a second."""
    tokens, time_ms = (np.cumsum(np.r_[0.0, column]) for column in (lens, gaps_ms))
    spans_ms = np.maximum(time_ms[size:] - time_ms[:-size], 1e-9)
    return int(((tokens[size:] - tokens[:-size]) / spans_ms).argmax())
