"""Find the layout that serves the most tokens/s with a fixed number of requests in flight.

Settings come from arithmetic, as in the runs that the planner's error was measured on. They are
changed only to meet bounds that the user gave.
"""

import contextlib
from collections.abc import Iterator, Sequence

from harness.plan.parallel import in_parallel
from harness.plan.progress import Progress
from harness.plan.search.candidates import by_kind, complexity, neighbours
from harness.plan.search.hybrids import NO_PROMPTS, as_split, local_share
from harness.plan.search.kv_pool import BatchLimits, DoesNotFit
from harness.plan.search.overrides import hold_choices
from harness.plan.search.pruning import Estimator, most_promising
from harness.plan.search.runs import Groups, Run, Runs
from harness.plan.search.settings import Sizer
from harness.plan.search.tuning import with_hold
from splitserve.config.layout import Layout, Role

_MOST_SCREENED = 28  # of each kind
_SCREENED_CLIENTS = 60_000  # summed over the first runs of a kind
_BUDGET_SHARES = (1, 1 / 2, 1 / 4, 1 / 16, 2)
_WORTH_TUNING = 3.0  # times its bound, a latency that other settings might still mend
_MOST_TUNED = 6


class ClosedLoopSearch:
    def __init__(self, runs: Runs, sizer: Sizer, concurrency: int, progress: Progress) -> None:
        self.runs, self.sizer, self.concurrency = runs, sizer, concurrency
        self.found: dict[Layout, Run] = {}
        self.untuned: set[Layout] = set()  # they miss the bounds, and other settings were not tried
        self.bounds_count = runs.spec.has_bounds  # those that nobody asked for rule nothing out
        self._progress = progress

    def counts(self, layout: Layout) -> bool:
        return self.found[layout].valid or not self.bounds_count

    def score(self, layout: Layout) -> tuple[bool, float]:
        return self.counts(layout), self.runs.tokens_per_s(self.found[layout])

    def ranked(self) -> list[Layout]:
        return sorted(sorted(self.found, key=complexity), key=self.score, reverse=True)

    def try_each(self, layouts: Sequence[Layout]) -> None:
        in_parallel(self._run, layouts)
        in_parallel(self._tune, list(self.untuned))

    def try_best(self, layouts: Sequence[Layout]) -> None:
        self._progress.stage = f"estimating {len(layouts):,} layouts"
        estimator = Estimator(self.runs.reuse, None)
        promising = most_promising(
            layouts,
            lambda layout: estimator.closed_loop_qps(self.sizer.groups(layout), self.concurrency),
            lambda _: self.concurrency,
            _SCREENED_CLIENTS,
            _MOST_SCREENED,
        )
        in_parallel(self._run, promising)
        in_parallel(self._climb, by_kind(layouts))
        for layout in [each for each in self.found if self._is_redundant(each)]:
            del self.found[layout]
        near = [
            layout
            for layout in self.ranked()
            if layout in self.untuned
            and self.runs.pressure(self.runs.point(self.found[layout])) < _WORTH_TUNING
        ]
        in_parallel(self._tune, near[:_MOST_TUNED])

    def _run(self, layout: Layout) -> None:
        self._progress.stage = f"simulating {layout}, after {len(self.found)} other layouts"
        self.found[layout] = self.runs.run_closed(self.sizer.groups(layout), self.concurrency)
        if not self.counts(layout):
            self.untuned.add(layout)

    def _climb(self, kind: list[Layout]) -> None:
        """Try other numbers of the leader's workers, for as long as that helps."""
        while True:
            leader = max((each for each in kind if each in self.found), key=self.score)
            untried = [each for each in neighbours(leader, kind) if each not in self.found]
            if not untried:
                return
            self._run(untried[0])

    def _is_redundant(self, layout: Layout) -> bool:
        is_paired = layout.is_hybrid and as_split(layout) in self.found
        return is_paired and local_share(self.found[layout]) < NO_PROMPTS

    def _tune(self, layout: Layout) -> None:
        self._progress.stage = f"tuning {layout}"
        others = self._other_settings(self.found[layout].groups)
        tried = (self.runs.run_closed(groups, self.concurrency) for groups in others)
        valid = (run for run in tried if run.valid)
        self.found[layout] = max(valid, key=self.runs.tokens_per_s, default=self.found[layout])
        self.untuned.discard(layout)

    def _other_settings(self, groups: Groups) -> Iterator[Groups]:
        """Other token budgets for the pool that prefills, and the first token held or not."""
        index = -1 if groups[-1].pool.role is Role.AGGREGATED else 0
        group, ladder = groups[index], self.sizer.budgets(groups[index].pool)
        wanted = (share * group.engine.max_num_tokens for share in _BUDGET_SHARES)
        budgets = {min(ladder, key=lambda step: abs(step - each)) for each in wanted}
        for budget in sorted(budgets):
            with contextlib.suppress(DoesNotFit):
                changed = list(groups)
                limits = BatchLimits(budget, group.engine.max_batch_size)
                changed[index] = self.sizer.with_limits(group, limits)
                for holds in hold_choices(self.runs.spec) if len(groups) > 1 else (False,):
                    yield with_hold(tuple(changed), holds)
