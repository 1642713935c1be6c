"""A fixed number of clients, which start at once and each send a query when their last has ended.

Settings come from arithmetic, as in the runs that the planner's error was measured on. They are
changed only to meet bounds that the user gave.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from harness.mlperf.rules import queries_of_clients
from harness.plan.costs.closed_loop import closed_loop_figures
from harness.plan.costs.steady import MeanRequest
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.loads.load import LEAST_GAIN, MOST_QUERIES, Load
from harness.plan.loads.run import Effort, Run
from harness.plan.pools import Groups
from harness.results import LoadPoint
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role

MAX_CONCURRENCY = 100_000
_USUAL_BUDGET = 8192  # of a rank: the engines' own default on large GPUs
_CURVE_SHARES = tuple(2.0**power for power in range(-6, 3))


@dataclass(frozen=True, kw_only=True, eq=False)
class ClosedLoop(Load):
    concurrency: int
    bounds_count: bool  # those that nobody asked for rule nothing out

    @property
    def most_tpot_ms(self) -> float:
        return self.bounds.tpot_ms if self.bounds_count else math.inf

    def estimate_layout_qps(self, groups: Groups) -> float:
        request = self.reuse.request(groups)
        if not request.decodes:
            return math.inf
        return closed_loop_figures(groups, request, self.concurrency)[0] / (request.decodes + 1)

    def first_limits(
        self,
        options: Sequence[WorkerGroup],
        request: MeanRequest,
        fitting_batch: Callable[[WorkerGroup], int],
    ) -> BatchLimits:
        """A step that holds a long prompt beside a full batch, as closed loops are run."""
        for group in options:
            role, ranks, batch = group.pool.role, group.pool.attention_dp, fitting_batch(group)
            needed = batch / ranks * (1 + group.engine.num_drafts) * (role is not Role.PREFILL)
            if role is not Role.DECODE:
                needed = max(needed + request.long_prompt, _USUAL_BUDGET)
            if group.engine.max_num_tokens >= needed * ranks:
                break
        return BatchLimits(group.engine.max_num_tokens, batch)

    def run(self, groups: Groups, amount: float, *, short: bool = False) -> Run:
        concurrency, duration_ms = round(amount), 1000 * self.rules.min_duration_s
        count = queries_of_clients(concurrency, self.rules.min_queries)
        while True:
            queries = self.queries(groups, 1.0, min(count, MOST_QUERIES))
            outcome = self.simulate(groups, queries, concurrency=concurrency)
            if outcome.last_sent_ms >= 0.97 * duration_ms or count >= MOST_QUERIES:
                break
            left_ms = duration_ms - outcome.last_sent_ms
            count += math.ceil(concurrency * left_ms / outcome.latency_ms.mean())
        count = len(queries)
        allowed = count - 1 - int(count * self.bounds.percentile / 100)
        is_valid = max(outcome.num_late_ttft, outcome.num_late_tpot) <= allowed
        qps = 1000 * count / outcome.ended_ms
        return Run(groups, qps, is_valid, queries, outcome, count, concurrency)

    def most(self, groups: Groups, effort: Effort, like: Run | None = None) -> Run:
        run = self.run(groups, self.concurrency)
        return run if self.counts(run) else replace(run, broken=run.worse_bound)

    def refined(self, best: Run, effort: Effort) -> Run:
        return best

    def is_worth_tuning(self, first_guess: Run) -> bool:
        return not self.counts(first_guess)

    def challenge(self, best: Run, groups: Groups, effort: Effort) -> Run | None:
        run = self.most(groups, effort)
        ours, theirs = self.score(run), self.score(best)
        return run if ours > theirs + LEAST_GAIN * abs(theirs) else None

    def curve(self, best: Run) -> list[Run]:
        counts = (round(share * self.concurrency) for share in _CURVE_SHARES)
        return [
            best if count == self.concurrency else self.run(best.groups, count)
            for count in sorted({min(max(count, 1), MAX_CONCURRENCY) for count in counts})
        ]

    def counts(self, run: Run) -> bool:
        return run.valid or not self.bounds_count

    def point(self, run: Run) -> LoadPoint:
        return structs.replace(super().point(run), concurrency=run.max_in_flight)
