"""Which request comes when, for the simulator and the load generator alike."""

import numpy as np

from harness.workload.prefixes import Ints, Rows
from harness.workload.workload import Seconds, Workload

USUAL_USERS = 256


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


def query_rows(workload: Workload, seed: int, count: int) -> Rows:
    """The rows of a run that replays no trace's times. Query `q` is of pass `q // len(workload)`.

    A file may be sorted, so a run shorter than the file takes a fair draw and not its head. But
    turns must follow one another, so a workload that states its sharing keeps its order.
    """
    if workload.states_sharing:
        return np.arange(count) % len(workload)
    return np.resize(np.random.RandomState(seed).permutation(len(workload)), count)


def interleave(num_turns: Ints, num_users: int, rng: np.random.Generator) -> Rows:
    """An order for turns that have no times, and are listed conversation by conversation.

    Conversations start one after another in random order, and about `num_users` are open at once.
    So about that many requests come between two turns of one conversation.
    """
    firsts = np.cumsum(num_turns) - num_turns
    # The unit of time is the gap between two conversations' starts.
    mean_pause = min(num_users, len(num_turns)) / num_turns.mean()
    paused = np.cumsum(mean_pause * rng.uniform(0.5, 1.5, num_turns.sum()))
    starts = rng.permutation(len(num_turns))
    return np.argsort(paused + np.repeat(starts - paused[firsts], num_turns), kind="stable")
