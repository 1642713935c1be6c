"""The one search: look closer at whichever layout promises most, until one keeps its promise.

A layout's rate is known in four stages, each more expensive and less hopeful than the last. The
first layout to lead at the last stage is the best, as far as the earlier stages never err low.
No stage depends on the rate to be served, so a higher one meets the same figures.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from harness.plan.costs.steady import Floats
from harness.plan.pools import with_costs
from harness.plan.search.candidates import KINDS, Candidates, Ints
from harness.plan.search.estimates import SHARES, PoolEstimates, Sample
from harness.plan.search.trials import Trials
from splitserve.config.layout import Layout, Role

ONE_MACHINE = 8  # devices
_USUAL_WORK = 20_000  # of a short run; tuning a layout whose runs are longer counts as several


class Stage(IntEnum):
    ARITHMETIC = 0
    POOLS_SIMULATED = 1
    TUNED = 2
    FINISHED = 3


class Objective(Protocol):
    """What a search makes least."""

    def costs(self, devices: Ints, qps: Floats) -> Floats:
        """One for each row of `Candidates.devices`. A higher rate never costs more."""

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        """From short runs."""

    def finished_qps(self, trials: Trials, layout: Layout) -> float:
        """The rate by which a layout is finally judged."""


class Found(NamedTuple):
    layout: Layout
    qps: float
    cost: float


class Search:
    """Once `most_tuned` layouts have been tuned, it chooses among those."""

    def __init__(
        self,
        trials: Trials,
        estimates: PoolEstimates,
        candidates: Candidates,
        objective: Objective,
        most_tuned: int,
    ) -> None:
        self._trials, self._estimates, self._objective = trials, estimates, objective
        self._candidates, self._most_tuned = candidates, most_tuned
        self._num_tuned = 0.0
        # Each pool's rate at each of `SHARES`. The last row stands for no prefill pool.
        self._steady_qps = np.zeros((len(candidates.pools) + 1, len(SHARES)))
        self._steady_qps[-1, -1] = np.inf
        for index in {*candidates.prefill.tolist(), *candidates.generating.tolist()} - {-1}:
            self._steady_qps[index] = estimates.steady_qps(candidates.pools[index])
        self._pool_qps = self._steady_qps.copy()
        self._simulated: set[Sample] = set()
        self._stages = np.zeros(len(candidates), np.int64)
        self._qps, self._costs = np.zeros(len(candidates)), np.zeros(len(candidates))
        self._estimate(np.arange(len(candidates)))

    def best(self, below: float = np.inf) -> Found | None:
        """None if no layout costs less than `below`."""
        while (index := self._most_promising(self._is_open(), below)) is not None:
            if self._stages[index] == Stage.FINISHED:
                layout = self._candidates.layout(index)
                return Found(layout, float(self._qps[index]), float(self._costs[index]))
            self._advance(index, may_simulate=self._trials.load.yields_to_bounds)
        return None

    def untried(self) -> Iterator[Layout]:
        """Those that `best` did not tune, the most promising first."""
        is_open = self._stages < Stage.TUNED
        while (index := self._most_promising(is_open, np.inf)) is not None:
            if self._stages[index] == Stage.ARITHMETIC:
                self._advance(index, may_simulate=False)
            else:
                is_open[index] = False
                yield self._candidates.layout(index)

    def _is_open(self) -> NDArray[np.bool_]:
        return self._stages >= (Stage.TUNED if self._num_tuned >= self._most_tuned else 0)

    def _most_promising(self, is_open: NDArray[np.bool_], below: float) -> int | None:
        costs = np.where(is_open, self._costs, np.inf)
        if not (least := costs.min(initial=np.inf)) < below:
            return None
        tied, candidates = np.flatnonzero(costs == least), self._candidates
        sizes = candidates.devices[tied].sum(axis=1)
        # The simplest, the best known, one within a machine, the largest, the one with most room.
        keys = (candidates.kinds[tied], -self._stages[tied], sizes > ONE_MACHINE, -sizes)
        # Where the bounds rule everything out, the widest tensor parallelism comes nearest.
        tp = np.array([pool.tp for pool in candidates.pools])
        last = (-self._qps[tied], -tp[candidates.generating[tied]], -tp[candidates.prefill[tied]])
        return int(tied[np.lexsort((*keys, *last)[::-1])[0]])

    def _advance(self, index: int, *, may_simulate: bool) -> None:
        trials, edge = self._trials, self._estimates.edge
        layout, stage = self._candidates.layout(index), self._stages[index]
        if stage == Stage.ARITHMETIC:
            if may_simulate and self._qps[index] and self._simulate_a_pool(layout):
                return
            groups = with_costs(trials.chooser.groups(layout), edge.apply)
            qps = min(self._qps[index], trials.load.estimate_layout_qps(groups))
        elif stage == Stage.POOLS_SIMULATED:
            qps = self._objective.tuned_qps(trials, layout)
            self._num_tuned += max(trials.tune(layout).work / _USUAL_WORK, 1)
        else:
            qps = self._objective.finished_qps(trials, layout)
        self._set(np.array([index]), np.array([qps]), Stage(stage + 1))

    def _simulate_a_pool(self, layout: Layout) -> bool:
        """False if all its pools have been. A hybrid's prefill pool overflows, and needs none."""
        estimates, candidates = self._estimates, self._candidates
        wanted = [(pool, pool.role) for pool in layout.pools]
        if layout.is_hybrid:
            wanted = [(layout.decode, role) for role in (Role.DECODE, Role.AGGREGATED)]
        samples = (estimates.sample_of(pool, role) for pool, role in wanted)
        sample = next((each for each in samples if each not in self._simulated), None)
        if sample is None:
            return False
        self._simulated.add(sample)
        # A hybrid's workers fall short as decode and aggregated ones do, by their share of prompts.
        shortfall = 1 - estimates.reached_share(sample)
        weights = SHARES if sample.role is Role.AGGREGATED else 1 - SHARES
        changed = [
            index
            for index, pool in enumerate(candidates.pools)
            if (pool.role is Role.PREFILL) == (sample.role is Role.PREFILL)
            and estimates.sample_of(pool, sample.role) == sample
        ]
        self._pool_qps[changed] -= self._steady_qps[changed] * shortfall * weights
        has_them = np.isin(candidates.prefill, changed) | np.isin(candidates.generating, changed)
        self._estimate(np.flatnonzero(has_them & (self._stages == Stage.ARITHMETIC)))
        return True

    def _estimate(self, indices: Ints) -> None:
        candidates = self._candidates
        first, last = candidates.prefill[indices], candidates.generating[indices]
        is_hybrid = candidates.kinds[indices] == KINDS.index("hybrid")
        prefill_qps = np.where(is_hybrid[:, None], self._steady_qps[first], self._pool_qps[first])
        qps = np.minimum(prefill_qps, self._pool_qps[last]).max(axis=1)
        self._set(indices, qps, Stage.ARITHMETIC)

    def _set(self, indices: Ints, qps: Floats, stage: Stage) -> None:
        self._stages[indices] = stage
        self._qps[indices] = qps
        self._costs[indices] = self._objective.costs(self._candidates.devices[indices], qps)
