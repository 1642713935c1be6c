"""What every kind of load answers, and what they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from harness.mlperf.rules import RunRules, poisson_arrivals_s
from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import Floats, MeanRequest, pool_qps, steady_qps, steady_state
from harness.plan.costs.token_budget import BatchLimits, best_limits
from harness.plan.loads.run import Effort, Run, with_latencies
from harness.plan.pools import Groups, generating, num_devices
from harness.plan.simulator.queries import Queries
from harness.results import LoadPoint
from harness.workload.arrivals import query_rows
from harness.workload.workload import Workload
from splitserve.config.deployment import Bounds, PlannedLoad, WorkerGroup

if TYPE_CHECKING:
    from harness.plan.simulator.run import Outcome

LEAST_GAIN = 0.002  # of other settings, to be worth having
# A run that the rules would make longer is cut to this many queries a device, or in all.
_MOST_QUERIES_A_DEVICE, MOST_QUERIES = 110_000, 2_500_000
_MOST_TOKENS = 10**9  # generated in a run, which bounds its steps
# A short run has a tail worth judging. Requests that seldom meet have no queue, and need fewer.
_SHORT_QUERIES, _LIGHT_QUERIES = 6000, 1500


@dataclass(frozen=True, kw_only=True, eq=False)
class Load(ABC):
    """A workload, how it is sent, and its bounds. All runs meet the same queries, to be fair.

    An `amount` is in the load's own unit: a rate, or a number of clients.
    """

    # Whether there can be less of it, so that there is a most that keeps the bounds.
    yields_to_bounds: ClassVar[bool] = False
    # Whether small changes of settings tell apart in short runs, and so are worth trying.
    tunes_finely: ClassVar[bool] = True
    short_lives: ClassVar[int] = 6  # the requests' lives that a short run lasts, so batches fill

    workload: Workload
    bounds: Bounds
    rules: RunRules
    seed: int
    _drawn: list[Queries] = field(default_factory=list, init=False, repr=False)

    @cached_property
    def reuse(self) -> Reuse:
        return Reuse(self.workload, self.seed)

    @property
    def request(self) -> MeanRequest:
        """With no cache."""
        return self.reuse.whole

    @property
    def most_tpot_ms(self) -> float:
        return self.bounds.tpot_ms

    @property
    def hits_depend_on_size(self) -> bool:
        """Whether a larger pool finds more in its caches, when each of its workers is as busy."""
        return self.workload.prefixes is not None

    @property
    def peak_factor(self) -> float:
        """Its peak rate over its mean."""
        return 1.0

    def estimate_qps(self, groups: Groups) -> float:
        """By arithmetic, which errs high."""
        return steady_qps(groups, self.reuse.request(groups), self.most_tpot_ms)

    def estimate_pool_qps(self, group: WorkerGroup, shares: Floats) -> Floats:
        """The same for one pool, as `pool_qps`."""
        return pool_qps(group, self.reuse.request((group,)), self.most_tpot_ms, shares)

    def estimate_layout_qps(self, groups: Groups) -> float:
        """A limit that neither pool shows by itself."""
        return math.inf

    def first_limits(
        self,
        options: Sequence[WorkerGroup],
        request: MeanRequest,
        fitting_batch: Callable[[WorkerGroup], int],
    ) -> BatchLimits:
        """Where tuning starts. `options` are one pool with each token budget, ascending."""
        return best_limits(options, request, fitting_batch, self.bounds)

    @abstractmethod
    def run(self, groups: Groups, amount: float, *, short: bool = False) -> Run: ...

    @abstractmethod
    def most(self, groups: Groups, effort: Effort, like: Run | None = None) -> Run:
        """The run at the most load that the workers take. `like` is that of similar workers."""

    @abstractmethod
    def refined(self, best: Run, effort: Effort) -> Run:
        """As `most`, for workers whose `best` was found in short runs with less effort."""

    @abstractmethod
    def challenge(self, best: Run, groups: Groups, effort: Effort) -> Run | None:
        """As `most`, if these workers beat `best`. That should cost one run where they do not."""

    def is_worth_tuning(self, first_guess: Run) -> bool:
        return True

    def curve(self, best: Run) -> list[Run]:
        """The same workers at other amounts, in order, `best` among them."""
        return [best]

    def tokens_per_s(self, run: Run) -> float:
        return run.qps * float(run.queries.output_lens.mean())

    def amount_in(self, point: LoadPoint) -> float:
        """With which to repeat that run."""
        return point.concurrency or point.qps

    def served_qps(self, run: Run) -> float:
        """What a fleet of these workers is sized by."""
        return run.served_qps

    def planned(self, run: Run) -> PlannedLoad:
        """What the router is told to expect."""
        return PlannedLoad(
            qps=run.qps,
            concurrency=run.max_in_flight or 0,
            answer_tokens=self.request.decodes + 1,
            prompt_tokens=self.request.prompt,
            hit_rate=run.cache_hit_rate,
        )

    def counts(self, run: Run) -> bool:
        """Whether the run keeps the bounds that rule a layout out."""
        return run.valid

    def score(self, run: Run) -> float:
        """Tokens/s; or, below zero, how badly a run that does not count misses its bounds."""
        if self.counts(run):
            return self.tokens_per_s(run)
        # To two figures, so that of equal misses the simplest layout is the nearest.
        miss = math.prod(max(share, 1) for share in self.shares_of_bounds(self.point(run)))
        return -float(f"{miss:.2g}")

    def point(self, run: Run) -> LoadPoint:
        """The figures of a run that did not stop early."""
        return with_latencies(self._throughput(run), run, self.bounds.percentile)

    def shares_of_bounds(self, point: LoadPoint) -> tuple[float, float]:
        return (
            (point.ttft_at_percentile_ms or 0) / self.bounds.ttft_ms,
            (point.tpot_at_percentile_ms or 0) / self.bounds.tpot_ms,
        )

    def request_in(self, run: Run) -> MeanRequest:
        """With the hits of a run that did not stop early."""
        request, judged = self.reuse.request(run.groups), run.queries.judged
        if (cached_lens := run.outcome.cached_lens) is None:
            return request
        return self.reuse.with_hits(request, run.queries.prompt_lens[judged], cached_lens[judged])

    def sustained_qps(self, groups: Groups, like: Run) -> float:
        """What these workers could keep up for good, with no bounds, and the hits of `like`."""
        return steady_qps(groups, self.request_in(like))

    def simulate(self, groups: Groups, queries: Queries, **how: Any) -> "Outcome":
        """The planner's one call of the simulator. numba is loaded only for this."""
        from harness.plan.simulator.run import simulate

        return simulate(groups, self.bounds, queries, **how)

    def queries(self, groups: Groups, qps: float, count: int) -> Queries:
        """With LoadGen's own arrivals. A longer draw begins with the shorter one."""
        drawn = next((each for each in self._drawn if len(each) >= count), None)
        if drawn is None:
            size = max(count, _SHORT_QUERIES, min(count * 3 // 2, MOST_QUERIES))
            arrivals_ms = 1000 * poisson_arrivals_s(self.seed, 1.0, size)
            drawn = Queries.of(
                self.workload, query_rows(self.workload, self.seed, size), arrivals_ms
            )
            self._drawn[:] = [drawn]
        return drawn.first(count).faster(qps)

    def short_length(self, groups: Groups, qps: float) -> int:
        group = generating(groups)
        step_ms = min(steady_state(group, self.reuse.request(groups)).step_ms, self.most_tpot_ms)
        life_s = (self.request.decodes + 1) * step_ms / 1000
        fewest = _SHORT_QUERIES if life_s * qps > group.pool.count else _LIGHT_QUERIES
        return max(fewest, int(self.short_lives * life_s * qps))

    def _cut_length(self, groups: Groups, qps: float, full_length: int, *, short: bool) -> int:
        most = min(_MOST_QUERIES_A_DEVICE * max(8, num_devices(groups)), MOST_QUERIES)
        count = min(full_length, most, int(_MOST_TOKENS / (self.request.decodes + 1)))
        return min(count, self.short_length(groups, qps)) if short else count

    def _throughput(self, run: Run) -> LoadPoint:
        return LoadPoint(
            valid=run.valid,
            qps=run.qps,
            tokens_per_s=self.tokens_per_s(run),
            cache_hit_rate=run.cache_hit_rate,
            host_hit_rate=run.host_hit_rate,
            num_queries=len(run.queries),
        )
