"""Whether predictions pick the better of aggregated and split, at equal speed for a user."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.planner_fit.serving_results import ServingRow
from harness.plan.costs.steady import Floats


class Choice(NamedTuple):
    """A split's tokens/s a GPU over aggregated serving's at the same TPOT, as logarithms."""

    measured: float
    predicted: float

    @property
    def is_right(self) -> bool:
        return (self.measured > 0) == (self.predicted > 0)


def choices(
    rows: Sequence[ServingRow], measured: Floats, predicted: Floats, by_engine: bool = True
) -> list[Choice]:
    """One for each split row whose TPOT lies within those of comparable aggregated rows.

    Comparable rows share model, GPU, precision, lengths, whether they speculate, and with
    `by_engine` the engine. The split is set against their frontier. Figures are logarithms, as a
    replay's; a case with no prediction is left out.
    """
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        key = (row.model, row.gpu, row.precision, row.workload, bool(row.speculation))
        groups[*key, row.engine * by_engine].append(index)
    num_gpus = np.log([row.gpus for row in rows])
    real, ours = ((each[:, 0] - num_gpus, each[:, 1]) for each in (measured, predicted))
    found = []
    for indices in groups.values():
        whole = [index for index in indices if not rows[index].prefill_workers]
        known = [index for index in whole if not np.isnan(ours[0][index])]
        for index in sorted({*indices} - {*whole}):
            if not known or np.isnan(ours[0][index]):
                continue
            if real[1][whole].min() <= real[1][index] <= real[1][whole].max():
                found.append(Choice(_gain(*real, index, whole), _gain(*ours, index, known)))
    return found


def _gain(per_gpu: Floats, tpot: Floats, index: int, rivals: list[int]) -> float:
    """A split that is faster for its user than every rival has none to lose to."""
    order = np.array(rivals)[np.argsort(tpot[rivals])]
    is_best_yet = per_gpu[order] >= np.maximum.accumulate(per_gpu[order])
    frontier = order[is_best_yet]
    rival = np.interp(tpot[index], tpot[frontier], per_gpu[frontier], left=-np.inf)
    return float(per_gpu[index] - rival)
