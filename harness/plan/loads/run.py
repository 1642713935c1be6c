"""A simulated run, and its figures by LoadGen's definitions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from msgspec import structs

from harness.mlperf.rules import percentile_of
from harness.plan.pools import Groups, prefilling
from harness.plan.simulator.queries import Queries
from harness.results import LoadPoint, Stages

if TYPE_CHECKING:
    from harness.plan.simulator.run import Outcome

Bound = Literal["TTFT", "TPOT"]

NO_PROMPTS = 0.005  # a hybrid that keeps fewer than this share of its prompts acts as a split
_STEP_WORK, _CACHE_WORK = 0.4, 6.0  # of a step, and of a query that may share its prefix
# The simulator skips the steps in which nothing happens, which for sessions are most.
_MOST_QUERY_WORK, _MOST_TURN_WORK = 120.0, 40.0


class Effort(NamedTuple):
    """How closely the most load is found, and whether in short runs."""

    precision: float
    is_short: bool


SCREENING, TUNING, FINAL = Effort(0.04, True), Effort(0.01, True), Effort(0.004, False)


@dataclass(frozen=True)
class Run:
    groups: Groups
    qps: float  # offered; in Offline and in a closed loop, achieved; of sessions, their least
    valid: bool
    queries: Queries
    outcome: "Outcome"
    full_length: int  # the queries that the rules demand
    max_in_flight: int | None = None  # where the clients hold further queries back
    sessions: int | None = None  # whose `queries` are only those that were judged
    # Of the run at the most load: the bound that more would miss, and whether no load is valid.
    # The run is then at a load too light to matter.
    broken: Bound | None = None
    is_idle: bool = False

    @property
    def served_qps(self) -> float:
        return 0.0 if self.is_idle else self.qps

    @property
    def achieved_qps(self) -> float:
        if self.sessions is None:
            return self.qps
        return 1000 * len(self.queries) / (self.outcome.last_sent_ms - self.outcome.settled_ms)

    @property
    def is_cut(self) -> bool:
        return len(self.queries) < self.full_length

    @property
    def worse_bound(self) -> Bound:
        return "TTFT" if self.outcome.num_late_ttft > self.outcome.num_late_tpot else "TPOT"

    @property
    def num_late(self) -> int:
        return max(self.outcome.num_late_ttft, self.outcome.num_late_tpot)

    @property
    def cache_hit_rate(self) -> float | None:
        judged, cached_lens = self.queries.judged, self.outcome.cached_lens
        if cached_lens is None:
            return 0.0 if prefilling(self.groups).engine.prefix_caching else None
        return float(cached_lens[judged].sum() / self.queries.prompt_lens[judged].sum())

    @property
    def host_hit_rate(self) -> float | None:
        judged, host_lens = self.queries.judged, self.outcome.host_lens
        if host_lens is None:
            return None
        return float(host_lens[judged].sum() / self.queries.prompt_lens[judged].sum())

    @property
    def local_share(self) -> float:
        """The share of the prompts that the generating workers prefilled themselves."""
        return float(self.outcome.workers["num_local"].sum()) / len(self.queries)

    @property
    def work(self) -> float:
        """What it cost to simulate. A search that counts this is the same on any machine."""
        num_steps = float(self.outcome.workers["num_steps"].sum()) / len(self.queries)
        each = 1 + _CACHE_WORK * (self.outcome.cached_lens is not None) + _STEP_WORK * num_steps
        return len(self.queries) * min(each, _MOST_TURN_WORK if self.sessions else _MOST_QUERY_WORK)

    @property
    def full_work(self) -> float:
        """The same, had it not been cut."""
        return self.work * self.full_length / len(self.queries)


def with_latencies(point: LoadPoint, run: Run, percentile: float) -> LoadPoint:
    """For a run that refused nothing, and did not stop early."""
    queries, outcome = run.queries, run.outcome
    outputs = queries.output_lens[queries.judged]
    ttft_ms, latency_ms = outcome.ttft_ms[queries.judged], outcome.latency_ms[queries.judged]
    queue_ms, prefill_ms, handoff_ms = (
        float(outcome.workers[total].sum()) / len(queries)
        for total in ("queue_ms", "prefill_ms", "handoff_ms")
    )
    point = structs.replace(
        point,
        ttft_p99_ms=percentile_of(ttft_ms, 99),
        ttft_mean_ms=float(ttft_ms.mean()),
        ttft_median_ms=float(np.median(ttft_ms)),
        ttft_at_percentile_ms=percentile_of(ttft_ms, percentile),
        stages=Stages(
            queue_ms=queue_ms,
            prefill_ms=prefill_ms - queue_ms,
            handoff_ms=handoff_ms,
            decode_ms=float(outcome.latency_ms.mean()) - prefill_ms - handoff_ms,
        ),
    )
    tpot_ms = (latency_ms - ttft_ms)[outputs > 1] / (outputs[outputs > 1] - 1)
    if not len(tpot_ms):
        return point
    return structs.replace(
        point,
        tpot_p99_ms=percentile_of(tpot_ms, 99),
        tpot_mean_ms=float(tpot_ms.mean()),
        tpot_median_ms=float(np.median(tpot_ms)),
        tpot_at_percentile_ms=percentile_of(tpot_ms, percentile),
    )
