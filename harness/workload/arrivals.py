"""When requests come, for the simulator and the load generator alike."""

import numpy as np

from harness.workload.workload import Seconds, Workload


def arrival_times(workload: Workload, qps: float, num_queries: int, seed: int = 0) -> Seconds:
    """Ascending times from 0 at a mean of `qps`: Poisson, unless the workload is a trace.

    A trace is repeated as often as needed and its clock is stretched by one factor, which keeps
    its bursts. Query `i` is then sample `i % len(workload)`.
    """
    trace = workload.arrivals_s
    if trace is None:
        gaps = np.random.default_rng(seed).exponential(1 / qps, num_queries)
        gaps[:1] = 0
        return np.cumsum(gaps)
    mean_gap = trace[-1] / (len(trace) - 1)
    passes, rows = np.divmod(np.arange(num_queries), len(trace))
    times: Seconds = passes * (trace[-1] + mean_gap) + trace[rows]
    # The part that is replayed has the rate asked for, though the whole trace's may differ.
    if num_queries > 1 and times[-1] > 0:
        mean_gap = times[-1] / (num_queries - 1)
    times /= mean_gap * qps
    return times
