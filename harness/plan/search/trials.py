"""What is known of each layout: screened and tuned in short runs, then finished at full length.

Each of these depends on nothing but its layout, so it is the same whether the user named the
layout or a search came upon it.
"""

from typing import NamedTuple

from harness.plan.loads.run import FINAL, SCREENING, TUNING, Effort, Run
from harness.plan.pools import with_costs
from harness.plan.progress import Progress
from harness.plan.question import Question
from harness.plan.search.tuning import Tuner
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.plan.settings.kv_pool import DoesNotFit
from splitserve.config.layout import Layout

# As `Run.work`, of a full run: beyond these its range, and then its rate, is found more roughly.
_EXPENSIVE_RUN_WORK, _LONG_RUN_WORK = 400_000, 1_000_000


class Range(NamedTuple):
    """With step costs at the edges of the planner's error. An end is 0 where no load is valid."""

    low_qps: float
    low_tokens_per_s: float
    high_tokens_per_s: float


class Trials:
    def __init__(self, question: Question, progress: Progress | None = None) -> None:
        self.question, self.load = question, question.load
        self.chooser = EngineSettingsChooser(question)
        self.tuner = Tuner(question, self.chooser)
        self.progress = progress or Progress()
        self.runs: dict[Layout, Run] = {}  # the best that is known of each
        self.ranges: dict[Layout, Range] = {}
        self.finished: set[Layout] = set()
        self._screened: dict[Layout, Run] = {}
        self._tuned: dict[Layout, Run] = {}

    def score(self, layout: Layout) -> float:
        return self.load.score(self.runs[layout])

    def misfit(self, layout: Layout) -> str | None:
        """Why its workers cannot hold the model, or None if they can."""
        try:
            self.chooser.groups(layout)
        except DoesNotFit as error:
            return str(error)
        return None

    def screen(self, layout: Layout) -> Run:
        """With first-guess settings."""
        if layout not in self._screened:
            self.progress.stage = f"screening {layout}, after {len(self._screened)} other layouts"
            run = self.load.most(self.chooser.groups(layout), SCREENING)
            self.runs[layout] = self._screened[layout] = self.tuner.with_best_hold(run, SCREENING)
        return self._screened[layout]

    def tune(self, layout: Layout) -> Run:
        if layout not in self._tuned:
            run = self.screen(layout)
            self.progress.stage = f"tuning {layout}"
            if self.load.is_worth_tuning(run):
                run = self.tuner.tuned(self.load.refined(run, TUNING))
            self.runs[layout] = self._tuned[layout] = run
        return self._tuned[layout]

    def finish(self, layout: Layout) -> Run:
        if layout in self.finished:
            return self.runs[layout]
        tuned = self.tune(layout)
        self.progress.stage = f"simulating {layout} at full length"
        is_long = tuned.full_work > _LONG_RUN_WORK
        final = self.load.refined(tuned, TUNING._replace(is_short=False) if is_long else FINAL)
        self.progress.stage = f"finding the range of {layout}"
        if final.is_idle:
            found = self.range_of(final, TUNING._replace(is_short=tuned.is_idle))
        elif final.work < _EXPENSIVE_RUN_WORK or final is tuned:
            found = self.range_of(final, FINAL)
        else:  # short runs give the range's ends as shares of the rate
            low_qps, *ends = self.range_of(tuned, TUNING)
            scale = self.load.tokens_per_s(final) / self.load.tokens_per_s(tuned)
            found = Range(low_qps * final.qps / tuned.qps, *(end * scale for end in ends))
        self.runs[layout], self.ranges[layout] = final, found
        self.finished.add(layout)
        return final

    def range_of(self, run: Run, effort: Effort) -> Range:
        """`run` was found with the same effort. The range always includes it."""
        fast, slow = (with_costs(run.groups, edge.apply) for edge in self.question.edges)
        high = self.load.most(fast, effort, run)
        low = run if run.is_idle else self.load.most(slow, effort, run)
        ends = [0.0 if each.is_idle else self.load.tokens_per_s(each) for each in (low, run, high)]
        return Range(min(map(self.load.served_qps, (low, run))), min(ends[:2]), max(ends[1:]))

    def estimated_range_of(self, run: Run) -> Range:
        """As shares of the run's rate, by arithmetic where that has a rate to go by."""
        fast, slow = (with_costs(run.groups, edge.apply) for edge in self.question.edges)
        low, middle, high = map(self.load.estimate_qps, (slow, run.groups, fast))
        if run.is_idle:
            return Range(0.0, 0.0, 0.0)
        if not (run.valid and middle):
            return self.range_of(run, SCREENING)
        scale = self.load.tokens_per_s(run) / middle
        return Range(run.qps * low / middle, low * scale, high * scale)
