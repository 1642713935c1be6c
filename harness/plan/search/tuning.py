"""Better engine settings for a layout, found by short simulated runs.

Every kind of layout gets the same moves, and a move that does not help costs one run.
"""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec import structs

from harness.plan.costs.token_budget import BatchLimits
from harness.plan.loads.run import TUNING, Effort, Run
from harness.plan.pools import Groups, costs_of, generating, with_generating
from harness.plan.question import Question
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.plan.settings.kv_pool import DoesNotFit
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, Role
from splitserve.policy.step_costs import StepWork

_MOST_ROUNDS = 3
_BUDGET_MOVES = (-1, 1, -2, 2, -3, 3, -5, 5)  # along the ladder; tiles make the curve jagged
_COARSE_BUDGET_MOVES = (-2, 2, -5, 5)
_BATCH_FACTORS = (0.9, 1.15, 0.75)
_SHARED_BATCH_FACTORS = (0.5, 1.6)  # how much KV a batch shares was only guessed
_PRESSED_SHARE = 0.02  # of the time, with a request kept waiting by memory or by the batch size


class Tuner:
    def __init__(self, question: Question, chooser: EngineSettingsChooser) -> None:
        self._load, self._holds, self._chooser = question.load, question.choices.holds, chooser

    def tuned(self, best: Run, only: Role | None = None, effort: Effort = TUNING) -> Run:
        """`best` is from short runs, and so is the answer."""
        tried = {_settings(best.groups)}
        indices = [i for i, each in enumerate(best.groups) if only in (None, each.pool.role)][::-1]
        for _ in range(_MOST_ROUNDS):
            before = best
            for index in indices:
                for moves in (self._budget_moves, self._batch_moves):
                    for limits in list(moves(best, index)):
                        groups = self._changed(best.groups, index, limits)
                        if groups and _settings(groups) not in tried:
                            tried.add(_settings(groups))
                            best = self._load.challenge(best, groups, effort) or best
            best = self.with_best_hold(best, effort)
            if best is before:
                break
        return best

    def with_best_hold(self, best: Run, effort: Effort) -> Run:
        """Holding the first token moves the hand-off's wait from TPOT to TTFT."""
        holds = generating(best.groups).holds_first_token
        is_free = len(best.groups) > 1 and len(self._holds) > 1
        if not is_free or best.broken != ("TTFT" if holds else "TPOT"):
            return best
        other = with_generating(best.groups, holds_first_token=not holds)
        return self._load.challenge(best, other, effort) or best

    def moved(self, groups: Groups, layout: Layout) -> Groups:
        """Another layout with the same kinds of worker, and these settings."""
        return tuple(
            structs.replace(tuned, pool=new.pool, costs=new.costs)
            for tuned, new in zip(groups, self._chooser.groups(layout), strict=True)
        )

    def _budget_moves(self, best: Run, index: int) -> Iterator[BatchLimits]:
        group, chooser = best.groups[index], self._chooser
        ladder, (budget, batch) = chooser.budgets(group.pool), _limits_of(group)
        if batch >= chooser.batch_within(group.pool, budget):  # only the budget held it down
            batch = chooser.fitting_batch(group, self._load.reuse.request((group,)))
        place = bisect_left(ladder, budget)
        is_fine = self._load.tunes_finely and group.pool.role is not Role.PREFILL
        moves = _BUDGET_MOVES if is_fine else _COARSE_BUDGET_MOVES
        places = [place + move for move in moves]
        if best.broken == "TPOT" and group.pool.role is Role.AGGREGATED:
            # All budgets whose full step breaks the bound do about as badly, so look below them.
            most_ms = self._load.bounds.tpot_ms * group.engine.tokens_per_step
            context = self._load.request.pairs / self._load.request.prompt
            edge = sum(costs_of(group).step_ms(StepWork(n, n * context)) < most_ms for n in ladder)
            places += [edge + move for move in moves if move < 0 and edge < place]
        for each in places:
            yield BatchLimits(ladder[min(max(each, 0), len(ladder) - 1)], batch)

    def _batch_moves(self, best: Run, index: int) -> Iterator[BatchLimits]:
        group, workers = best.groups[index], best.outcome.workers
        pool = workers[workers["pool"] == index]
        pressed_ms = (pool["kv_full_ms"] + pool["batch_full_ms"]).sum()
        if group.pool.role is Role.PREFILL or pressed_ms <= _PRESSED_SHARE * pool["busy_ms"].sum():
            return
        budget, batch = _limits_of(group)
        is_shared = best.outcome.cached_lens is not None
        for factor in _BATCH_FACTORS + _SHARED_BATCH_FACTORS * is_shared:
            size = max(1, round(batch * factor))
            size -= size % 8 if size > 64 else 0
            yield BatchLimits(budget, min(size, self._chooser.most_batch_size(group.pool)))

    def _changed(self, groups: Groups, index: int, limits: BatchLimits) -> Groups | None:
        try:
            changed = self._chooser.with_limits(groups[index], limits)
        except DoesNotFit:
            return None
        return (*groups[:index], changed, *groups[index + 1 :])


def _limits_of(group: WorkerGroup) -> BatchLimits:
    return BatchLimits(group.engine.max_num_tokens, group.engine.max_batch_size)


def _settings(groups: Groups) -> tuple[object, ...]:
    return (*map(_limits_of, groups), generating(groups).holds_first_token)
