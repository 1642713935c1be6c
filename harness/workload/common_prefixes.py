"""For each of many sequences, the longest beginning that an earlier one has too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.workload.prefixes import Ints, Rows

_CELLS_A_STEP, _WIDEST_STEP = 2**19, 256


def common_prefixes(values: NDArray[Any], starts: Rows, lens: Ints) -> tuple[Rows, Ints]:
    """Each sequence's source, the earliest that has that beginning, and the beginning's length.

    Sequence `i` is the `lens[i]` values from `starts[i]`. All follow the first for as long as they
    equal it. Those that part from it in the same way then follow the earliest among themselves.
    """
    sources, shared = np.zeros(len(lens), np.intp), np.zeros(len(lens), np.int32)
    rows = np.arange(1, len(lens) if len(values) else 0)
    while len(rows):
        steps = np.arange(np.clip(_CELLS_A_STEP // len(rows), 1, _WIDEST_STEP))
        leaders, depths = sources[rows], shared[rows]
        own, theirs = (
            values.take((starts[each] + depths)[:, None] + steps, mode="clip")
            for each in (rows, leaders)
        )
        left = np.minimum(lens[rows], lens[leaders]) - depths
        is_equal = np.logical_and.accumulate((own == theirs) & (steps < left[:, None]), axis=1)
        shared[rows] += is_equal.sum(axis=1, dtype=np.int32)
        goes_on = is_equal[:, -1].copy()

        parted = np.flatnonzero(~goes_on & (shared[rows] < lens[rows]))
        depths = shared[rows[parted]]
        way = np.stack([values[starts[rows[parted]] + depths], leaders[parted] << 32 | depths])
        order = np.lexsort(way)  # stable, so the earliest comes first
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.diff(way[:, order]).any(axis=0)
        parted = parted[order]
        followers = parted[~is_first]
        sources[rows[followers]] = rows[parted[is_first]][np.cumsum(is_first) - 1][~is_first]
        shared[rows[followers]] += 1
        goes_on[followers] = True
        rows = rows[goes_on]
    return sources, shared
