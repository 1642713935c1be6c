"""The order in which a run takes a workload's rows, in the simulator and live alike."""

import numpy as np

from harness.workload.prefixes import Rows
from harness.workload.workload import Workload


def query_rows(workload: Workload, seed: int, count: int) -> Rows:
    """The rows of a run that replays no trace's times. Query `q` is of pass `q // len(workload)`.

    A file may be sorted, so a run shorter than the file takes a fair draw and not its head. But
    turns must follow one another, so a workload that states its sharing keeps its order.
    """
    if workload.states_sharing:
        return np.arange(count) % len(workload)
    return np.resize(np.random.RandomState(seed).permutation(len(workload)), count)
