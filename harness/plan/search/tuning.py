"""Better engine settings for a layout, found by short simulated runs.

Every kind of layout gets the same moves. A move costs one run: it must pass at a rate just above
the best so far, and only then is its own best rate found.
"""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec import structs

from harness.plan.search.kv_pool import BatchLimits, DoesNotFit
from harness.plan.search.overrides import hold_choices
from harness.plan.search.rate import Rate, best_rate
from harness.plan.search.runs import Groups, Runs
from harness.plan.search.settings import Sizer
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, Role

PRECISION = 0.01
SMALL_MACHINE = 16  # devices; a larger one's runs are too dear to try everything
_LEAST_GAIN = 0.002
_MOST_ROUNDS = 3
_BUDGET_MOVES = (-1, 1, -2, 2, -3, 3, -5, 5)  # along the ladder; tiles make the curve jagged
_PREFILL_BUDGET_MOVES = (-2, 2, -5, 5)
_BATCH_FACTORS = (0.9, 1.15, 0.75)
_SHARED_BATCH_FACTORS = (0.5, 1.6)  # how much KV a batch shares was only guessed
_PRESSED_SHARE = 0.02  # of the time, with a request kept waiting by memory or by the batch size


def limits_of(group: WorkerGroup) -> BatchLimits:
    return BatchLimits(group.engine.max_num_tokens, group.engine.max_batch_size)


def with_hold(groups: Groups, holds: bool) -> Groups:
    return (*groups[:-1], structs.replace(groups[-1], holds_first_token=holds))


class Tuner:
    def __init__(self, runs: Runs, sizer: Sizer) -> None:
        self._runs, self._sizer = runs, sizer

    def tuned(self, best: Rate) -> Rate:
        """`best` is from short runs, and so is the answer."""
        tried = {_settings(best.groups)}
        for _ in range(_MOST_ROUNDS):
            before = best
            for index in reversed(range(len(best.groups))):
                for moves in (self._budget_moves, self._batch_moves):
                    for limits in list(moves(best, index)):
                        groups = self._changed(best.groups, index, limits)
                        if groups and _settings(groups) not in tried:
                            tried.add(_settings(groups))
                            best = self.challenge(best, groups) or best
            best = self.with_best_hold(best)
            if best is before:
                break
        return best

    def with_best_hold(self, best: Rate, precision: float = PRECISION) -> Rate:
        """Holding the first token moves the hand-off's wait from TPOT to TTFT."""
        holds = best.groups[-1].holds_first_token
        is_free = len(best.groups) > 1 and len(hold_choices(self._runs.spec)) > 1
        if not is_free or best.broken != ("TTFT" if holds else "TPOT"):
            return best
        return self.challenge(best, with_hold(best.groups, not holds), precision) or best

    def challenge(self, best: Rate, groups: Groups, precision: float = PRECISION) -> Rate | None:
        """The rate of `groups`, if it beats `best`."""
        runs = self._runs
        if runs.is_offline:  # one length for all, since a longer run loses less to its tail
            run = runs.run(groups, best.qps, length=len(best.run.queries.arrivals_ms))
            return Rate(run, None) if run.qps > best.qps * (1 + _LEAST_GAIN) else None
        if not best.qps:
            if not runs.run(groups, best.run.qps, short=True, stops_early=True).valid:
                return None
            found = best_rate(runs, groups, precision=precision, short=True)
            return found if found.qps else None
        qps = best.qps * (1 + precision)
        if qps > (most_qps := runs.most_qps(groups, best.run)):
            return self._if_quicker(best, groups) if most_qps >= 0.999 * best.qps else None
        run = runs.run(groups, qps, short=True, stops_early=True)
        if not run.valid:
            return None
        return best_rate(runs, groups, precision=precision, short=True, start=run)

    def moved(self, groups: Groups, layout: Layout) -> Groups:
        """Another layout with the same kinds of worker, and these settings."""
        return tuple(
            structs.replace(tuned, pool=new.pool, costs=new.costs)
            for tuned, new in zip(groups, self._sizer.groups(layout), strict=True)
        )

    def _if_quicker(self, best: Rate, groups: Groups) -> Rate | None:
        """Where a short run cannot be pushed until it fails, the smaller backlog wins."""
        if sum(group.pool.num_devices for group in groups) > SMALL_MACHINE:
            return None
        run = self._runs.run(groups, best.qps, short=True, stops_early=True)
        least = (1 + _LEAST_GAIN) * self._runs.tokens_per_s(best.run)
        if run.valid and self._runs.tokens_per_s(run) > least:
            return Rate(run, None)
        return None

    def _budget_moves(self, best: Rate, index: int) -> Iterator[BatchLimits]:
        group = best.groups[index]
        ladder, (budget, batch) = self._sizer.budgets(group.pool), limits_of(group)
        if batch >= self._sizer.batch_within(
            group.pool, budget
        ):  # only the budget was holding it down
            batch = self._sizer.fitting_batch(group, self._sizer.shape_on(group))
        place = bisect_left(ladder, budget)
        for move in _PREFILL_BUDGET_MOVES if group.pool.role is Role.PREFILL else _BUDGET_MOVES:
            yield BatchLimits(ladder[min(max(place + move, 0), len(ladder) - 1)], batch)

    def _batch_moves(self, best: Rate, index: int) -> Iterator[BatchLimits]:
        group, workers = best.groups[index], best.run.outcome.workers
        pool = workers[workers["pool"] == index]
        pressed_ms = (pool["kv_full_ms"] + pool["batch_full_ms"]).sum()
        if group.pool.role is Role.PREFILL or pressed_ms <= _PRESSED_SHARE * pool["busy_ms"].sum():
            return
        budget, batch = limits_of(group)
        is_shared = best.run.outcome.cached_lens is not None
        for factor in _BATCH_FACTORS + _SHARED_BATCH_FACTORS * is_shared:
            size = max(1, round(batch * factor))
            size -= size % 8 if size > 64 else 0
            yield BatchLimits(budget, min(size, self._sizer.most_batch_size(group.pool)))

    def _changed(self, groups: Groups, index: int, limits: BatchLimits) -> Groups | None:
        try:
            changed = self._sizer.with_limits(groups[index], limits)
        except DoesNotFit:
            return None
        return (*groups[:index], changed, *groups[index + 1 :])


def _settings(groups: Groups) -> tuple[object, ...]:
    return (*map(limits_of, groups), groups[-1].holds_first_token)
