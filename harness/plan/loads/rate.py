"""Queries that arrive at a rate whatever the answers do, as in MLPerf's Server scenario."""

import math
from dataclasses import dataclass, replace

import numpy as np

from harness.mlperf.rules import max_late
from harness.plan.costs.steady import Floats, MeanRequest, pool_qps, steady_qps
from harness.plan.costs.token_budget import idle_prefill_ms
from harness.plan.loads.load import LEAST_GAIN, Load
from harness.plan.loads.run import Bound, Effort, Run
from harness.plan.pools import Groups, costs_of, generating, num_devices, prefilling
from harness.plan.simulator.queries import Queries
from splitserve.config.deployment import Bounds, WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepWork

_SMALL_MACHINE = 16  # devices; a larger one's runs are too expensive to try everything
_LAST_QUERIES = 32
_CUT_OVERLOAD, _MOST_OVERLOAD = 1.02, 4.0
_LIGHT_LOAD = 0.02  # requests in flight on a worker, below which none meets another
_CURVE_LOADS = (0.3, 0.6, 0.9)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rate(Load):
    """With LoadGen's Poisson arrivals, its length of run and its verdict."""

    yields_to_bounds = True
    delivery_ms: float = 0.0  # by which an answer's end takes longer to arrive than its first token
    has_queue: bool = True  # as our router has

    def estimate_pool_qps(self, group: WorkerGroup, shares: Floats) -> Floats:
        # With caches that never evict, since this may rule a layout out.
        prompt = self.reuse.request((group,), math.inf).long_prompt
        request = replace(self.reuse.request((group,)), long_prompt=prompt)
        return self.pool_qps_of(group, request, shares)

    def pool_qps_of(self, group: WorkerGroup, request: MeanRequest, shares: Floats) -> Floats:
        """No share of the prompts is any use where a long one is late even on an idle worker."""
        prompt = request.long_prompt
        idle_ms = idle_prefill_ms(costs_of(group), prompt, group.rank_engine.max_num_tokens)
        prefills = shares < 1 if group.pool.role is Role.PREFILL else shares == 1
        qps = pool_qps(group, request, self.most_tpot_ms, shares)
        return qps * ~(prefills & (idle_ms > self.bounds.ttft_ms))

    def nearest_amount(self, qps: float) -> float:
        """Of those that there can be."""
        return qps

    def next_amount(self, qps: float, factor: float) -> float:
        return qps * factor

    def run(
        self,
        groups: Groups,
        amount: float,
        *,
        short: bool = False,
        length: int | None = None,
        stops_early: bool = False,
    ) -> Run:
        full_length = self._full_length(amount)
        count = length or self._cut_length(groups, amount, full_length, short=short)
        queries = self.queries(groups, amount, count)
        is_long_enough = max_late(full_length, self.bounds.percentile) is not None
        most_late = self._most_late(queries, full_length)
        outcome = self.simulate(
            groups,
            queries,
            max_late=most_late if stops_early else None,
            has_queue=self.has_queue,
            delivery_ms=self.delivery_ms,
        )
        run = Run(groups, amount, is_long_enough, queries, outcome, full_length)
        is_served = run.num_late <= most_late and not outcome.has_overloaded
        return run if is_served else replace(run, valid=False)

    def most(self, groups: Groups, effort: Effort, like: Run | None = None) -> Run:
        before = self.estimate_qps(like.groups) if like else 0.0
        start = like.served_qps * self.estimate_qps(groups) / before if like and before else 0.0
        return self.bisect(groups, effort, start)

    def bisect(self, groups: Groups, effort: Effort, start: float | Run) -> Run:
        """Step away from `start` in growing strides until the verdict changes, then halve them.

        `start` is a valid run of these workers, a rate to try first, or 0 for the estimate.
        """
        sustained = steady_qps(groups, self.reuse.request(groups))
        lowest = self.nearest_amount(min(self.light_qps(groups), sustained / 2))
        valid = start if isinstance(start, Run) else None
        invalid: tuple[float, Bound] | None = None
        stride = 2 * effort.precision if start else max(effort.precision, 0.06)
        if isinstance(start, Run):
            qps = self.next_amount(start.qps, 1 + stride)
        else:
            qps = max(start or 0.97 * self.estimate_qps(groups), lowest)
        while True:
            qps = self.nearest_amount(qps)
            run = self.run(groups, qps, short=effort.is_short, stops_early=qps > lowest)
            if run.valid:
                valid = run
            elif qps <= lowest and valid is None:
                return replace(run, broken=run.worse_bound, is_idle=True)
            else:
                invalid = (qps, run.worse_bound)
            if valid and invalid:
                if invalid[0] <= self.next_amount(valid.qps, 1 + effort.precision) * 1.0001:
                    return replace(valid, broken=invalid[1])
                qps = math.sqrt(valid.qps * invalid[0])
            elif valid:
                highest = self.nearest_amount(self.believable_qps(groups, run))
                if qps >= highest:
                    return replace(valid, broken=None)
                qps = min(self.next_amount(qps, 1 + stride), highest)
            else:
                qps = max(self.next_amount(qps, 1 / (1 + stride)), lowest)
            stride *= 2

    def refined(self, best: Run, effort: Effort) -> Run:
        if best.is_idle:
            return best
        return self.bisect(best.groups, effort, best if effort.is_short else best.qps)

    def challenge(self, best: Run, groups: Groups, effort: Effort) -> Run | None:
        if best.is_idle:
            if not self.run(groups, best.qps, short=True, stops_early=True).valid:
                return None
            found = self.most(groups, effort)
            return None if found.is_idle else found
        qps = self.next_amount(best.qps, 1 + effort.precision)
        if qps > (most_qps := self.believable_qps(groups, best)):
            return self._if_quicker(best, groups) if most_qps >= 0.999 * best.qps else None
        run = self.run(groups, qps, short=True, stops_early=True)
        return self.bisect(groups, effort, run) if run.valid else None

    def curve(self, best: Run) -> list[Run]:
        shares = () if best.is_idle else _CURVE_LOADS
        return [*(self.run(best.groups, share * best.qps, short=True) for share in shares), best]

    def tokens_per_s(self, run: Run) -> float:
        # LoadGen's clock stops when the last query issued ends. Which that is, is chance, so this
        # takes an average answer at the pace of the last few.
        outputs, arrivals_ms = run.queries.output_lens, run.queries.arrivals_ms
        last = slice(-max(1, min(_LAST_QUERIES, len(outputs) // 16)), None)
        ttft_ms = run.outcome.ttft_ms[last]
        after_ms = run.outcome.latency_ms[last] - ttft_ms
        tpot_ms = after_ms.sum() / max((outputs[last] - 1).sum(), 1)
        drain_ms = float(ttft_ms.mean() + tpot_ms * self.request.decodes)
        issue_ms = 1000 * run.full_length / run.qps if run.is_cut else float(arrivals_ms[-1])
        tokens_per_s = 1000 * run.full_length * self._mean_answer(run) / (issue_ms + drain_ms)
        # Over capacity, the last queries may be served before a backlog that others are in, and
        # a longer run would only have a longer backlog.
        if not run.valid and run.qps > self.sustained_qps(run.groups, run):
            return min(tokens_per_s, 1000 * float(outputs.sum()) / run.outcome.ended_ms)
        return tokens_per_s

    def believable_qps(self, groups: Groups, like: Run) -> float:
        """The highest rate to believe, since a run can end before its queue has grown."""
        return (_CUT_OVERLOAD if like.is_cut else _MOST_OVERLOAD) * self.sustained_qps(groups, like)

    def light_qps(self, groups: Groups) -> float:
        request, group = self.request, generating(groups)
        prompt = StepWork(math.ceil(request.prompt), request.pairs)
        step = StepWork(num_decodes=1, num_context_tokens=int(request.held))
        life_ms = costs_of(prefilling(groups)).step_ms(prompt)
        life_ms += request.decodes * costs_of(group).step_ms(step)
        return _LIGHT_LOAD * group.pool.count * 1000 / life_ms

    def passing_bounds(self, run: Run) -> Bounds:
        """The tightest that leave no more queries late than LoadGen allows."""
        ttft_ms, latency_ms, outputs = (
            column[run.queries.judged]
            for column in (run.outcome.ttft_ms, run.outcome.latency_ms, run.queries.output_lens)
        )
        tpot_ms = (latency_ms - ttft_ms) / np.maximum(outputs - 1, 1)
        place = -1 - self._most_late(run.queries, run.full_length)
        return Bounds(float(np.sort(ttft_ms)[place]), float(np.sort(tpot_ms)[place]))

    def _most_late(self, queries: Queries, full_length: int) -> int:
        allowed = max_late(full_length, self.bounds.percentile) or 0
        return allowed * len(queries.prompt_lens[queries.judged]) // full_length

    def _if_quicker(self, best: Run, groups: Groups) -> Run | None:
        """Where a short run cannot be pushed until it fails, the smaller backlog wins."""
        if num_devices(groups) > _SMALL_MACHINE:
            return None
        run = self.run(groups, best.qps, short=True, stops_early=True)
        is_quicker = run.valid and self.score(run) > (1 + LEAST_GAIN) * self.score(best)
        return run if is_quicker else None

    def _full_length(self, qps: float) -> int:
        """A long run's arrivals are not drawn anew only to count them."""
        expected = qps * self.rules.min_duration_s
        if expected < 10_000:
            return self.rules.server_length(self.workload, qps, self.seed)
        return self.rules.at_least(math.ceil(expected), self.workload)

    def _mean_answer(self, run: Run) -> float:
        return float(run.queries.output_lens.mean())
