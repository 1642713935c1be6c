"""Every query at once, with no bounds on latency, as in MLPerf's Offline scenario."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.plan.costs.steady import Floats, MeanRequest
from harness.plan.costs.token_budget import BatchLimits, best_limits
from harness.plan.loads.load import LEAST_GAIN, Load
from harness.plan.loads.run import Effort, Run
from harness.plan.pools import Groups, generating, prefilling
from harness.results import LoadPoint
from splitserve.config.deployment import WorkerGroup


@dataclass(frozen=True, kw_only=True, eq=False)
class Offline(Load):
    """An amount is the rate expected, which sets a run's length."""

    short_lives = 24  # the tail must weigh little

    @property
    def most_tpot_ms(self) -> float:
        return math.inf

    def first_limits(
        self,
        options: Sequence[WorkerGroup],
        request: MeanRequest,
        fitting_batch: Callable[[WorkerGroup], int],
    ) -> BatchLimits:
        return best_limits(options, request, fitting_batch, None)

    def run(self, groups: Groups, amount: float, *, short: bool = False, length: int = 0) -> Run:
        full_length = self.rules.offline_length(self.workload, amount)
        count = length or self._cut_length(groups, amount, full_length, short=short)
        queries, in_flight = self.queries(groups, math.inf, count), _in_flight(groups)
        outcome = self.simulate(groups, queries, max_in_flight=in_flight)
        qps = _achieved_qps(outcome.latency_ms, outcome.last_sent_ms, max(count, full_length))
        return Run(groups, qps, True, queries, outcome, full_length, in_flight)

    def most(self, groups: Groups, effort: Effort, like: Run | None = None) -> Run:
        """Other workers get the length of `like`, since a longer run loses less to its tail."""
        if like:
            return self.run(groups, like.qps, length=len(like.queries))
        return self.run(groups, self.estimate_qps(groups), short=effort.is_short)

    def refined(self, best: Run, effort: Effort) -> Run:
        return best if effort.is_short else self.most(best.groups, effort)

    def challenge(self, best: Run, groups: Groups, effort: Effort) -> Run | None:
        run = self.most(groups, effort, best)
        return run if run.qps > best.qps * (1 + LEAST_GAIN) else None

    def point(self, run: Run) -> LoadPoint:
        return self._throughput(run)


def _in_flight(groups: Groups) -> int:
    """Enough open requests to keep every batch full, and few enough that routing stays dynamic."""
    group = generating(groups)
    batch = min(group.engine.max_batch_size, group.engine.max_num_tokens)
    return math.ceil(1.5 * group.pool.count * batch) + 2 * prefilling(groups).pool.count


def _achieved_qps(latency_ms: Floats, last_sent_ms: float, full_length: int) -> float:
    """The queries that a cut run left out go at the pace that it kept while its workers were full.

    Otherwise its start and its tail would weigh more than they do, and favour small batches.
    """
    ends_ms = np.sort(latency_ms)
    count, total_ms = len(ends_ms), float(ends_ms[-1])
    full_ms = ends_ms[(ends_ms > last_sent_ms / 3) & (ends_ms <= last_sent_ms)]
    if count == full_length or len(full_ms) < count / 4:
        return 1000 * count / total_ms
    # Answers of one length end in waves, which sway a fitted line less than its two ends.
    query_ms = float(np.polyfit(np.arange(len(full_ms)), full_ms, 1)[0])
    return 1000 * full_length / (total_ms + (full_length - count) * query_ms)
