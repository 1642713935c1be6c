"""A rate with a trace's own bursts: its clock is stretched to each rate."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from harness.plan.loads.rate import Rate
from harness.plan.loads.run import Run
from harness.plan.pools import Groups, prefilling
from harness.plan.simulator.queries import Queries
from harness.plan.simulator.traces import busiest_queries, trace_queries

# A longer trace is represented by its busiest stretches, in a short run and in a full one.
_SHORT_ROWS, _MOST_ROWS = 8000, 250_000
_PEAK_ROWS, _PEAK_SHARE = 2000, 0.02  # the more of the two; a file's unit of time is only guessed


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace(Rate):
    is_whole: bool = True  # otherwise a run replays only as much of it as a live trial would
    _replayed: dict[tuple[int, bool], Queries] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def peak_factor(self) -> float:
        """The peak is the busiest stretch that is too long to be busy by chance."""
        times_s = self.workload.arrivals_s
        assert times_s is not None
        size = min(max(_PEAK_ROWS, int(_PEAK_SHARE * len(times_s))), len(times_s) - 1)
        shortest_s = max((times_s[size:] - times_s[:-size]).min(), 1e-9)
        return max(float(size / shortest_s * times_s[-1] / (len(times_s) - 1)), 1.0)

    def queries(self, groups: Groups, qps: float, count: int) -> Queries:
        caches = prefilling(groups).engine.prefix_caching
        if (queries := self._replayed.get((count, caches))) is None:
            if self.is_whole and count < len(self.workload):
                queries = busiest_queries(self.workload, count, caches=caches)
            else:
                queries = trace_queries(self.workload, count)
            if count in (_SHORT_ROWS, _MOST_ROWS, len(self.workload)):
                self._replayed[count, caches] = queries
        return queries.faster(qps)

    def short_length(self, groups: Groups, qps: float) -> int:
        return max(super().short_length(groups, qps), min(len(self.workload), _SHORT_ROWS))

    def _full_length(self, qps: float) -> int:
        if not self.is_whole:
            return super()._full_length(qps)
        count = max(qps * self.rules.min_duration_s, self.rules.min_queries)
        return math.ceil(count / len(self.workload)) * len(self.workload)

    def _cut_length(self, groups: Groups, qps: float, full_length: int, *, short: bool) -> int:
        count = super()._cut_length(groups, qps, full_length, short=short)
        return (
            min(count, max(_MOST_ROWS, self.short_length(groups, qps))) if self.is_whole else count
        )

    def _mean_answer(self, run: Run) -> float:
        return self.request.decodes + 1 if run.is_cut else super()._mean_answer(run)
