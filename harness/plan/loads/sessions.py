"""Open sessions, whose turns each wait for an answer and then for a pause. More load is more.

Searches compare rates, so an amount is the least rate that so many sessions send within the bounds:
that of answers which take all the time allowed. A run's figures are of its steady state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import structs

from harness.plan.costs.session_reuse import SessionReuse
from harness.plan.costs.steady import Floats, MeanRequest, layout_qps
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import Run
from harness.plan.pools import Groups, with_generating
from harness.plan.simulator.queries import Queries
from harness.results import LoadPoint
from harness.workload.session_draws import NOMINAL_TOKEN_S, SessionDraws
from splitserve.config.deployment import PlannedLoad, WorkerGroup
from splitserve.config.layout import Role

MAX_SESSIONS = 100_000
_SHORT_TURNS, _FULL_TURNS = 5000, 30_000  # that are judged
_SHORT_TURNS_EACH, _FULL_TURNS_EACH = 3, 9  # at least, of each open session
_LEAST_STEP = 0.02  # between two numbers of sessions: closer ones differ only by chance
_CURVE_LOADS = (0.3, 0.6, 0.85, 1.15, 1.3, 1.6, 2.0)
_RATE_ROUNDS = 3
_FIRST_BUDGET = 4096  # of a rank
_LONG_HEAD = 90  # the percentile of the sessions' shared heads that the router is told


@dataclass(frozen=True, kw_only=True, eq=False)
class Sessions(Rate):
    tunes_finely = False
    counts_rate: bool = False  # a fleet is wanted for the rate that they send, not for their number

    @cached_property
    def reuse(self) -> SessionReuse:
        return SessionReuse(self.workload, self.seed, self.bounds.percentile)

    @cached_property
    def draws(self) -> SessionDraws:
        return SessionDraws(self.workload, self.seed)

    @cached_property
    def slowest_turn_s(self) -> float:
        """From one turn of a session to its next."""
        answer_s = (self.request.decodes + 1) * (self.bounds.tpot_ms / 1000 - NOMINAL_TOKEN_S)
        return max(self.draws.turn_s + self.bounds.ttft_ms / 1000 + answer_s, self.draws.turn_s / 8)

    @property
    def hits_depend_on_size(self) -> bool:
        return False

    def amount_of(self, num_sessions: float) -> float:
        return min(max(round(num_sessions), 1), MAX_SESSIONS) / self.slowest_turn_s

    def sessions_at(self, amount: float) -> int:
        return min(max(round(amount * self.slowest_turn_s), 1), MAX_SESSIONS)

    def amount_in(self, point: LoadPoint) -> float:
        return self.amount_of(point.sessions or point.qps * self.draws.turn_s)

    def amount_sending(self, groups: Groups, qps: float) -> float:
        """Of the sessions that send about this rate to these workers, if they can take it."""
        amount = self.amount_of(qps * self.draws.turn_s)
        for _ in range(_RATE_ROUNDS):
            amount = min(amount * qps / self.run(groups, amount, short=True).achieved_qps, qps)
        return self.nearest_amount(amount)

    def nearest_amount(self, qps: float) -> float:
        return self.amount_of(qps * self.slowest_turn_s)

    def next_amount(self, qps: float, factor: float) -> float:
        count = self.sessions_at(qps)
        step = max(count * max(abs(factor - 1), _LEAST_STEP), 1)
        return self.amount_of(count + math.copysign(step, factor - 1))

    def estimate_qps(self, groups: Groups) -> float:
        return layout_qps(groups, self.estimate_pool_qps)

    def estimate_pool_qps(self, group: WorkerGroup, shares: Floats) -> Floats:
        """With the best of the lifetimes that the pool's caches could give its sessions' KV."""
        if not group.engine.prefix_caching:
            return super().estimate_pool_qps(group, shares)
        kept = 1 - shares if group.pool.role is Role.PREFILL else shares
        cache_tokens = group.pool.count * group.engine.block_size
        cache_tokens *= max(group.engine.num_blocks, group.engine.host_blocks)
        best = np.zeros(len(shares))
        for request, token_s in reversed(self.reuse.lifetimes):
            qps = self.pool_qps_of(group, request, shares)
            if (qps <= best).all():
                break
            best = np.maximum(best, np.minimum(qps, cache_tokens / (kept * token_s + 1e-9)))
        return best

    def first_limits(
        self,
        options: Sequence[WorkerGroup],
        request: MeanRequest,
        fitting_batch: Callable[[WorkerGroup], int],
    ) -> BatchLimits:
        """Most steps have no prompt, and the few long prompts hold up every turn behind them."""
        if options[0].pool.role is not Role.AGGREGATED:
            return super().first_limits(options, request, fitting_batch)
        least = _FIRST_BUDGET * options[0].pool.attention_dp
        group = next((each for each in options if each.engine.max_num_tokens >= least), options[-1])
        return BatchLimits(group.engine.max_num_tokens, fitting_batch(group))

    def run(
        self,
        groups: Groups,
        amount: float,
        *,
        short: bool = False,
        length: int | None = None,
        stops_early: bool = False,
    ) -> Run:
        count = self.sessions_at(amount)
        full_length = max(_FULL_TURNS, _FULL_TURNS_EACH * count)
        length = length or (max(_SHORT_TURNS, _SHORT_TURNS_EACH * count) if short else full_length)
        planned = with_generating(groups, admission=self._planned(count))
        judged_s, late_share = length * self.draws.turn_s / count, 1 - self.bounds.percentile / 100
        while True:  # answers that are quick and have no pauses can use up a draw
            queries = Queries.of_sessions(self.workload, self.draws.turns(count, judged_s))
            most_late = int(late_share * len(queries))
            outcome = self.simulate(
                planned,
                queries,
                max_late=most_late if stops_early else None,
                has_queue=self.has_queue,
                delivery_ms=self.delivery_ms,
            )
            num_late, judged = max(outcome.num_late_ttft, outcome.num_late_tpot), outcome.is_judged
            if num_late > most_late or 2 * judged.sum() >= length:
                break
            judged_s *= 2
        queries, outcome = queries.only(judged), outcome.only(judged)
        is_valid = num_late <= self._most_late(queries, 0) and not outcome.has_overloaded
        full_length = full_length if length < full_length else len(queries)
        amount = self.amount_of(count)
        return Run(groups, amount, is_valid, queries, outcome, full_length, sessions=count)

    def served_qps(self, run: Run) -> float:
        return run.achieved_qps if self.counts_rate and not run.is_idle else run.served_qps

    def curve(self, best: Run) -> list[Run]:
        """It goes past the most, to show the cliff."""
        shares = () if best.is_idle else _CURVE_LOADS
        amounts = {self.nearest_amount(share * best.qps) for share in shares} | {best.qps}
        return [
            best if amount == best.qps else self.run(best.groups, amount, short=True)
            for amount in sorted(amounts)
        ]

    def tokens_per_s(self, run: Run) -> float:
        """At the least rate, so that more sessions always score higher."""
        return run.qps * (self.request.decodes + 1)

    def light_qps(self, groups: Groups) -> float:
        return self.amount_of(1)

    def planned(self, run: Run) -> PlannedLoad:
        return structs.replace(
            self._planned(self.sessions_at(run.qps)),
            qps=run.achieved_qps,
            prompt_tokens=self.request.prompt,
            hit_rate=run.cache_hit_rate,
        )

    def _planned(self, num_sessions: int) -> PlannedLoad:
        assert self.workload.sessions
        return PlannedLoad(
            sessions=num_sessions,
            shared_tokens=int(np.percentile(self.workload.sessions.shared_tokens, _LONG_HEAD)),
            answer_tokens=self.request.decodes + 1,
        )

    def _most_late(self, queries: Queries, full_length: int) -> int:
        return len(queries) - 1 - int(len(queries) * self.bounds.percentile / 100)

    def _if_quicker(self, best: Run, groups: Groups) -> Run | None:
        return None

    def _throughput(self, run: Run) -> LoadPoint:
        return structs.replace(
            super()._throughput(run),
            qps=run.achieved_qps,
            tokens_per_s=run.achieved_qps * float(run.queries.output_lens.mean()),
            sessions=run.sessions,
        )
