"""Simulated runs, with LoadGen's arrivals, length and verdict."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from harness.mlperf import rules
from harness.models import bounds_of
from harness.plan.caching import is_caching_on
from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import Shape, steady_qps, steady_state
from harness.plan.simulator.latencies import with_latencies
from harness.plan.simulator.queries import Queries
from harness.plan.simulator.run import Outcome, simulate
from harness.plan.simulator.traces import busiest_queries, trace_queries
from harness.results import LoadPoint
from harness.workload.order import query_rows
from harness.workload.workload import Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

Groups = tuple[WorkerGroup, ...]

# A run that the rules would make longer is cut to this many queries a device, or in all.
MOST_QUERIES_A_DEVICE, MOST_QUERIES = 110_000, 2_500_000
_MOST_TOKENS = 10**9  # generated in a run, which bounds its steps
# A short run lasts several requests' lives, so that batches fill, and has a tail worth judging.
_SHORT_LIVES, _SHORT_QUERIES, _LIGHT_QUERIES = 6, 6000, 1500
# A longer trace is represented by its busiest stretches, in a short run and in a full one.
_SHORT_TRACE_ROWS, _MOST_TRACE_ROWS = 8000, 250_000
_MOST_CLIENTS = 1_000_000
# An answer's last chunk leaves among those of its whole batch, and the stream must then be closed.
# Where steps are near the TPOT bound, this decides whether short answers are late.
# The figure is from emulated workers behind the real router, on two busy cores.
DELIVERY_MS = 16.0
_LAST_QUERIES = 32
_CUT_OVERLOAD, _MOST_OVERLOAD = 1.02, 4.0


@dataclass(frozen=True)
class Run:
    groups: Groups
    qps: float  # offered; in Offline and in a closed loop, achieved
    valid: bool
    queries: Queries
    outcome: Outcome
    full_length: int  # the queries that the rules demand
    concurrency: int | None = None  # of a closed loop

    @property
    def is_cut(self) -> bool:
        return len(self.queries.arrivals_ms) < self.full_length

    @property
    def cache_hit_rate(self) -> float | None:
        judged, cached_lens = self.queries.judged, self.outcome.cached_lens
        if cached_lens is None:
            return 0.0 if self.groups[0].engine.prefix_caching else None
        return float(cached_lens[judged].sum() / self.queries.prompt_lens[judged].sum())


def offline_in_flight(groups: Groups) -> int:
    """Enough open requests to keep every batch full, and few enough that routing stays dynamic."""
    last = groups[-1]
    batch = min(last.engine.max_batch_size, last.engine.max_num_tokens)
    return math.ceil(1.5 * last.pool.count * batch) + 2 * groups[0].pool.count


def _offline_qps(outcome: Outcome, full_length: int) -> float:
    """The queries that a cut run left out go at the pace that it kept while its workers were full.

    Otherwise its start and its tail would weigh more than they do, and favour small batches.
    """
    ends_ms = np.sort(outcome.latency_ms)
    count, total_ms = len(ends_ms), float(ends_ms[-1])
    full_ms = ends_ms[(ends_ms > outcome.last_sent_ms / 3) & (ends_ms <= outcome.last_sent_ms)]
    if count == full_length or len(full_ms) < count / 4:
        return 1000 * count / total_ms
    # Answers of one length end in waves, which sway a fitted line less than its two ends.
    query_ms = float(np.polyfit(np.arange(len(full_ms)), full_ms, 1)[0])
    return 1000 * full_length / (total_ms + (full_length - count) * query_ms)


class Runs:
    """Runs of one spec and workload. All meet the same queries, so that they compare fairly."""

    def __init__(self, spec: Spec, workload: Workload, *, whole_trace: bool = True) -> None:
        """Without `whole_trace` a run replays only as much of a trace as a live trial would."""
        self.spec, self.workload, self.bounds = spec, workload, bounds_of(spec)
        self.reuse = Reuse(workload, spec.seed)
        self.shape = self.reuse.whole  # with no cache
        self.is_offline = spec.scenario == "offline"
        self.most_step_ms = math.inf if self.is_offline else self.bounds.tpot_ms
        self._is_trace = workload.arrivals_s is not None and not self.is_offline
        self._rules = rules.run_rules(spec, workload)
        self._is_whole_trace = self._is_trace and whole_trace
        self._drawn = self._draw(_SHORT_QUERIES)
        self._replayed: dict[int, Queries] = {}

    def estimate_qps(self, groups: Groups) -> float:
        return steady_qps(groups, self.reuse.shape(groups), self.most_step_ms)

    def shape_in(self, run: Run) -> Shape:
        """With the hits of a run that did not stop early."""
        shape, judged = self.reuse.shape(run.groups), run.queries.judged
        if (cached_lens := run.outcome.cached_lens) is None:
            return shape
        return self.reuse.with_hits(shape, run.queries.prompt_lens[judged], cached_lens[judged])

    def sustained_qps(self, groups: Groups, like: Run) -> float:
        """What these workers could keep up for good, with no bounds, and the hits of `like`."""
        return steady_qps(groups, self.shape_in(like))

    def run(
        self,
        groups: Groups,
        qps: float,
        *,
        short: bool = False,
        length: int | None = None,
        stops_early: bool = False,
    ) -> Run:
        """In Offline, `qps` is the rate expected, which sets the run's length."""
        full_length = self._length(qps)
        num_devices = max(8, sum(group.pool.num_devices for group in groups))
        most = min(MOST_QUERIES_A_DEVICE * num_devices, MOST_QUERIES)
        count = min(full_length, most, int(_MOST_TOKENS / (self.shape.decodes + 1)))
        if self._is_whole_trace:
            count = min(count, max(_MOST_TRACE_ROWS, self.short_length(groups, qps)))
        if short:
            count = min(count, self.short_length(groups, qps))
        count = length or count
        queries = self.queries(qps, count)
        if self.is_offline:
            outcome = simulate(groups, self.bounds, queries, offline_in_flight(groups))
            achieved = _offline_qps(outcome, max(count, full_length))
            return Run(groups, achieved, True, queries, outcome, full_length)
        allowed = rules.max_late(full_length, self.bounds.percentile)
        max_late = (allowed or 0) * len(queries.prompt_lens[queries.judged]) // full_length
        outcome = simulate(
            groups,
            self.bounds,
            queries,
            max_late=max_late if stops_early else None,
            delivery_ms=DELIVERY_MS,
        )
        in_bounds = max(outcome.num_late_ttft, outcome.num_late_tpot) <= max_late
        return Run(groups, qps, in_bounds and allowed is not None, queries, outcome, full_length)

    def run_closed(self, groups: Groups, concurrency: int) -> Run:
        """All clients start at once, and each sends its next query when the last has ended."""
        if concurrency > _MOST_CLIENTS:
            raise BadInput(f"--concurrency {concurrency}: a plan takes at most {_MOST_CLIENTS:,}")
        count = rules.closed_loop_queries(structs.replace(self.spec, concurrency=concurrency))
        duration_ms = 1000 * (self.spec.min_duration_s or 0)
        while True:
            queries = self._independent_queries(1.0, min(count, MOST_QUERIES))
            outcome = simulate(groups, self.bounds, queries, concurrency=concurrency)
            if outcome.last_sent_ms >= 0.97 * duration_ms or count >= MOST_QUERIES:
                break
            left_ms = duration_ms - outcome.last_sent_ms
            count += math.ceil(concurrency * left_ms / outcome.latency_ms.mean())
        count = len(queries.arrivals_ms)
        allowed = count - 1 - int(count * self.bounds.percentile / 100)
        is_valid = max(outcome.num_late_ttft, outcome.num_late_tpot) <= allowed
        qps = 1000 * count / outcome.ended_ms
        return Run(groups, qps, is_valid, queries, outcome, count, concurrency)

    def most_qps(self, groups: Groups, like: Run) -> float:
        """The highest rate to believe, since a run can end before its queue has grown."""
        return (_CUT_OVERLOAD if like.is_cut else _MOST_OVERLOAD) * self.sustained_qps(groups, like)

    def short_length(self, groups: Groups, qps: float) -> int:
        steady = steady_state(groups[-1], self.reuse.shape(groups))
        step_ms = min(steady.step_ms, self.most_step_ms)
        life_s = (self.shape.decodes + 1) * step_ms / 1000
        lives = _SHORT_LIVES * (4 if self.is_offline else 1)  # there the tail must weigh little
        trace_rows = min(len(self.workload), _SHORT_TRACE_ROWS) if self._is_trace else 0
        # Requests that seldom meet take a step for each token, and have no queue to wait for.
        fewest = _SHORT_QUERIES if life_s * qps > groups[-1].pool.count else _LIGHT_QUERIES
        return max(fewest, trace_rows, int(lives * life_s * qps))

    def tokens_per_s(self, run: Run) -> float:
        outputs, arrivals_ms = run.queries.output_lens, run.queries.arrivals_ms
        if self.is_offline or run.concurrency:
            return run.qps * float(outputs.mean())
        # LoadGen's clock stops when the last query issued ends. Which that is, is chance, so this
        # takes an average answer at the pace of the last few.
        last = slice(-max(1, min(_LAST_QUERIES, len(outputs) // 16)), None)
        ttft_ms = run.outcome.ttft_ms[last]
        after_ms = run.outcome.latency_ms[last] - ttft_ms
        tpot_ms = after_ms.sum() / max((outputs[last] - 1).sum(), 1)
        drain_ms = float(ttft_ms.mean() + tpot_ms * self.shape.decodes)
        issue_ms = 1000 * run.full_length / run.qps if run.is_cut else float(arrivals_ms[-1])
        mean_output = self.shape.decodes + 1 if self._is_trace and run.is_cut else outputs.mean()
        tokens_per_s = 1000 * run.full_length * float(mean_output) / (issue_ms + drain_ms)
        if run.valid:
            return tokens_per_s
        # Over capacity, the last queries may be served before a backlog that others are in, and
        # a longer run would only have a longer backlog.
        if run.qps > self.sustained_qps(run.groups, run):
            return min(tokens_per_s, 1000 * float(outputs.sum()) / run.outcome.ended_ms)
        return tokens_per_s

    def point(self, run: Run) -> LoadPoint:
        """The figures of a run that did not stop early."""
        point = LoadPoint(
            valid=run.valid,
            qps=run.qps,
            tokens_per_s=self.tokens_per_s(run),
            concurrency=run.concurrency,
            cache_hit_rate=run.cache_hit_rate,
            num_queries=len(run.queries.output_lens),
        )
        if self.is_offline and not run.concurrency:
            return point
        return with_latencies(point, run.queries, run.outcome, self.bounds.percentile)

    def pressure(self, point: LoadPoint) -> float:
        """The larger of TTFT and TPOT, as a share of its bound."""
        return max(
            (point.ttft_at_percentile_ms or 0) / self.bounds.ttft_ms,
            (point.tpot_at_percentile_ms or 0) / self.bounds.tpot_ms,
        )

    def _length(self, qps: float) -> int:
        """`rules.run_length`, without drawing a long run's arrivals anew only to count them."""
        expected = qps * self._rules.min_duration_s
        if self._is_whole_trace:
            count, unit = max(expected, self._rules.min_queries), len(self.workload)
            return math.ceil(count / unit) * unit
        if self.is_offline or expected < 10_000:
            return rules.run_length(self.spec, self.workload, qps)
        count, unit = max(expected, self._rules.min_queries), len(self.workload)
        return math.ceil(count / unit) * unit if self._rules.whole_passes else math.ceil(count)

    def queries(self, qps: float, count: int) -> Queries:
        if not self._is_trace:
            return self._independent_queries(math.inf if self.is_offline else qps, count)
        if (queries := self._replayed.get(count)) is None:
            if self._is_whole_trace and count < len(self.workload):
                queries = busiest_queries(self.workload, count, caches=is_caching_on(self.spec))
            else:
                queries = trace_queries(self.workload, count)
            if count in (_SHORT_TRACE_ROWS, _MOST_TRACE_ROWS, len(self.workload)):
                self._replayed[count] = queries
        return queries.faster(qps)

    def _independent_queries(self, qps: float, count: int) -> Queries:
        drawn = self._drawn
        if count > len(drawn.arrivals_ms):
            drawn = self._drawn = self._draw(max(count, min(count * 3 // 2, MOST_QUERIES)))
        return drawn.first(count).faster(qps)

    def _draw(self, count: int) -> Queries:
        """Queries at one a second. A longer draw begins with the shorter one."""
        workload, seed = self.workload, self.spec.seed
        arrivals_ms = 1000 * rules.poisson_arrivals_s(seed, 1.0, count)
        return Queries.of(workload, query_rows(workload, seed, count), arrivals_ms)
