"""The fewest devices of one kind that serve a rate, with step costs at their slow edge.

A best-first search. Arithmetic gives every layout a rate, which simulations of its family then
correct. The layout whose replicas look cheapest is screened in short runs; if it still looks
cheapest, it is tuned and finished just as `plan --layout` would.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from harness.plan.progress import Progress
from harness.plan.search.candidates import can_run, complexity
from harness.plan.search.error_range import at_edge
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.pruning import Estimator
from harness.plan.search.rate import best_rate
from harness.plan.search.tuning import Tuner
from splitserve.config.layout import Layout, Pool, Role

MOST_REPLICAS = 1024
_ONE_MACHINE = 8  # devices
_MOST_REPLICA_QPS = 250  # beyond this a larger pool gains little, and is dear to simulate
_SCREEN_PRECISION = 0.04
_TUNING_GAIN = 1.05  # hoped for from a layout that has only been screened
_POOLING_GAIN = 1.05  # hoped for from one that is twice as large as any of its family yet tried
_MOST_SCREENED = 14
_MOST_FINISHED = 4


class Replicated(NamedTuple):
    layout: Layout
    replicas: int

    @property
    def num_devices(self) -> int:
        return self.replicas * self.layout.num_devices


class _Candidate(NamedTuple):
    """A family's cheapest fleet. The least is the best."""

    num_devices: float
    kind: int
    negative_qps: float
    entry: int  # in the family's arrays


@dataclass
class _Family:
    """Layouts of the same workers. Each array has an entry for each layout."""

    smallest: Layout
    prefill_counts: NDArray[np.int64]
    counts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    estimates: NDArray[np.float64]
    simulated: dict[int, float] = field(default_factory=dict)  # low-end rates, by index
    finished: set[int] = field(default_factory=set)

    def layout(self, index: int) -> Layout:
        prefill, last = self.smallest.prefill, self.smallest.decode
        return Layout(
            prefill and structs.replace(prefill, count=int(self.prefill_counts[index])),
            structs.replace(last, count=int(self.counts[index])),
        )

    def expected_qps(self) -> NDArray[np.float64]:
        """Each estimate, corrected as the most alike layout's was by its simulation."""
        if not self.simulated:
            return self.estimates
        known = np.array(list(self.simulated))
        shares = np.array(list(self.simulated.values())) / self.estimates[known]
        distances = sum(
            np.abs(np.log(np.maximum(counts, 1)[:, None] / np.maximum(counts[known], 1)))
            for counts in (self.prefill_counts, self.counts)
        )
        is_larger = self.sizes >= 2 * self.sizes[known].max()
        gains = np.where(is_larger, _POOLING_GAIN, 1.0)
        return np.asarray(self.estimates * shares[np.argmin(distances, axis=1)] * gains)


class FleetSearch:
    def __init__(self, search: LayoutSearch, qps: float, progress: Progress) -> None:
        self._search, self._qps, self._progress = search, qps, progress
        runs = search.runs
        self._slow = search.sizer.machine.edges[1]
        self._estimator = Estimator(runs.reuse, None if runs.is_offline else runs.bounds)

    def low_qps(self, layout: Layout) -> float:
        """A run can end before its queue has grown, but a fleet must keep up for good."""
        search = self._search
        if layout not in search.finalists:
            search.finish(layout)
        run = search.rates[layout].run
        sustained = search.runs.sustained_qps(at_edge(run.groups, self._slow), run)
        return min(search.ranges[layout].low_qps, sustained)

    def replicated(self, layout: Layout) -> Replicated | None:
        """As many of a layout as the rate needs; None if no number of them would do."""
        low_qps = self.low_qps(layout)
        replicas = math.ceil(self._qps / low_qps) if low_qps else math.inf
        return Replicated(layout, int(replicas)) if replicas <= MOST_REPLICAS else None

    def cheapest(
        self, families: Sequence[Layout], most_devices: int, to_beat: Replicated | None
    ) -> Replicated | None:
        """`families` have one worker in each pool. Returns `to_beat` if none is cheaper."""
        open_families = [self._family(layout, most_devices) for layout in families]
        candidates = [self._best_of(family) for family in open_families]
        best, num_screened, num_finished = to_beat, 0, 0
        while num_finished < _MOST_FINISHED:
            may_screen = num_screened < _MOST_SCREENED * (1 + (best is None))
            choices = [
                (each, place)
                for place, each in enumerate(candidates)
                if each and (may_screen or open_families[place].simulated)
            ]
            if not choices or (best and min(choices)[0].num_devices >= best.num_devices):
                break
            chosen, place = min(choices)
            family, index = open_families[place], chosen.entry
            layout = family.layout(index)
            if may_screen and index not in family.simulated and not family.finished:
                num_screened += 1
                family.simulated[index] = _TUNING_GAIN * self._screened_qps(layout)
            else:
                num_finished += 1
                found = self.replicated(layout)
                if found and (best is None or found.num_devices < best.num_devices):
                    best = found
                if not family.finished:  # what tuning gains is now known, and need not be hoped
                    family.simulated.clear()
                family.simulated[index] = self.low_qps(layout)
                family.finished.add(index)
            candidates[place] = self._best_of(family)
        return best

    def _family(self, smallest: Layout, most_devices: int) -> _Family:
        prefill_size = smallest.prefill.devices_per_worker if smallest.prefill else 0
        size = smallest.decode.devices_per_worker
        prefill_counts, counts = np.meshgrid(
            np.arange(1, most_devices // prefill_size + 1) if prefill_size else [0],
            np.arange(1, most_devices // size + 1),
        )
        sizes = prefill_counts * prefill_size + counts * size
        fits = sizes <= most_devices
        prefill_counts, counts, sizes = prefill_counts[fits], counts[fits], sizes[fits]
        groups = at_edge(self._search.sizer.groups(smallest), self._slow)
        # Caches are guessed at for one machine's worth. Simulations correct that too.
        num_copies = max(min(_ONE_MACHINE, most_devices) / smallest.num_devices, 1)
        shape = self._search.runs.reuse.shape(groups, num_copies)
        estimates = self._estimator.qps_by_count(groups, shape, prefill_counts, counts)
        is_modest = (estimates <= _MOST_REPLICA_QPS) | (sizes <= _ONE_MACHINE) | (counts == 1)
        kept = is_modest & (estimates > 0)
        return _Family(smallest, prefill_counts[kept], counts[kept], sizes[kept], estimates[kept])

    def _best_of(self, family: _Family) -> _Candidate | None:
        expected = family.expected_qps()
        with np.errstate(divide="ignore"):
            replicas = np.ceil(self._qps / expected)
        totals = np.where(replicas <= MOST_REPLICAS, replicas * family.sizes, np.inf)
        totals[list(family.finished)] = np.inf
        if not np.isfinite(totals).any():
            return None
        # Of equal fleets: one whose replica is one machine, the largest pool, the most room.
        keys = (totals, family.sizes > _ONE_MACHINE, replicas, -replicas * expected)
        index = int(np.lexsort(keys[::-1])[0])
        kind, _ = complexity(family.smallest)
        return _Candidate(totals[index], kind, -replicas[index] * expected[index], index)

    def _screened_qps(self, layout: Layout) -> float:
        runs, sizer = self._search.runs, self._search.sizer
        self._progress.stage = f"screening {layout} on {runs.spec.device}"
        groups = at_edge(sizer.groups(layout), self._slow)
        rate = best_rate(runs, groups, precision=_SCREEN_PRECISION, short=True)
        rate = Tuner(runs, sizer).with_best_hold(rate, _SCREEN_PRECISION)
        return min(rate.qps, runs.sustained_qps(groups, rate.run))


def smallest_layouts(search: LayoutSearch, most_devices: int) -> Iterator[Layout]:
    """One of each family that fits and can run, with one worker in each pool."""
    workers = search.sizer.fitting_shapes
    for prefill in (None, *(Pool.of(Role.PREFILL, 1, worker) for worker in workers)):
        for role in (Role.DECODE, Role.AGGREGATED) if prefill else (Role.AGGREGATED,):
            for worker in workers:
                layout = Layout(prefill, Pool.of(role, 1, worker))
                if layout.num_devices <= most_devices and can_run(search.runs.spec, layout):
                    yield layout
