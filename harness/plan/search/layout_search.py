"""Find the best layout: prune by arithmetic, screen and tune in short runs, finish at full length.

Aggregated layouts, splits and hybrids each go through all of this, so that none is the underdog
only because it was tuned less. A finalist's settings and rate depend on nothing but its layout, so
they are the same whether the user named it or the search found it.
"""

from collections.abc import Sequence

from harness.plan.parallel import in_parallel
from harness.plan.progress import Progress
from harness.plan.search.candidates import by_kind, complexity, neighbours
from harness.plan.search.error_range import RateRange, range_of
from harness.plan.search.hybrids import NO_PROMPTS, as_split, local_share
from harness.plan.search.pruning import Estimator, most_promising
from harness.plan.search.rate import FINAL_PRECISION, Rate, best_rate
from harness.plan.search.runs import Runs
from harness.plan.search.settings import Sizer
from harness.plan.search.tuning import PRECISION, SMALL_MACHINE, Tuner
from harness.plan.search.work import short_run_work, work_of
from splitserve.config.layout import Layout

_SCREEN_PRECISION = 0.04
_MOST_SCREENED = 28  # of each kind: every layout of eight devices, for a dense model
_RIVAL_SHARE = 0.93  # tuning can lift a layout that is this near the best of its kind
_MOST_FINALISTS = 8
# In units of `work_of`.
_SCREENING_WORK = 900_000  # one short run of each layout of a kind
_FINALISTS_WORK = 2_000_000  # one full run of each finalist, beyond those that must be
_DEAR_RUN_WORK = 400_000


class LayoutSearch:
    def __init__(self, runs: Runs, sizer: Sizer, progress: Progress | None = None) -> None:
        self.runs, self.sizer = runs, sizer
        self.rates: dict[Layout, Rate] = {}  # the best that is known of each
        self.ranges: dict[Layout, RateRange] = {}
        self.finalists: set[Layout] = set()
        self._progress = progress or Progress()
        self._screened: dict[Layout, Rate] = {}
        self._tuned: dict[Layout, Rate] = {}

    def score(self, layout: Layout) -> float:
        """Tokens/s; or, below zero, how badly a layout with no valid rate misses its bounds."""
        run = self.rates[layout].run
        if run.valid:
            return self.runs.tokens_per_s(run)
        # To two figures, so that of equal misses the simplest layout is the nearest.
        point, bounds = self.runs.point(run), self.runs.bounds
        ttft_factor = max((point.ttft_at_percentile_ms or 0) / bounds.ttft_ms, 1)
        tpot_factor = max((point.tpot_at_percentile_ms or 0) / bounds.tpot_ms, 1)
        return -float(f"{ttft_factor * tpot_factor:.2g}")

    def ranked(self) -> list[Layout]:
        return sorted(self.rates, key=lambda each: (-self.score(each), complexity(each)))

    def _is_redundant(self, layout: Layout) -> bool:
        """A hybrid whose workers keep no prompts is only its split again, and less simple."""
        if not layout.is_hybrid or as_split(layout) not in self.rates:
            return False
        is_matched = self.score(as_split(layout)) >= _RIVAL_SHARE * self.score(layout) > 0
        return is_matched and local_share(self.rates[layout].run) < NO_PROMPTS

    def try_each(self, layouts: Sequence[Layout]) -> None:
        """Tune and finish every one of these."""
        in_parallel(self.finish, layouts)

    def try_roughly(
        self, layouts: Sequence[Layout], also: Sequence[Layout] = (), *, widely: bool = False
    ) -> None:
        """In short runs, with no ranges: `also`, and the likeliest few or all that a plan would."""
        promising = self._promising(layouts, _SCREENING_WORK * widely)
        in_parallel(self.screen, list(dict.fromkeys((*promising, *also))))
        in_parallel(lambda kind: self._leader(kind, with_rival=False), by_kind(layouts))

    def try_best(self, layouts: Sequence[Layout]) -> None:
        in_parallel(self.screen, self._promising(layouts, _SCREENING_WORK))
        leaders = in_parallel(self._leader, by_kind(layouts))
        in_parallel(self.finish, [each for each in leaders if not self._is_redundant(each)])
        for layout in [each for each in self.rates if self._is_redundant(each)]:
            if layout not in self.finalists:
                del self.rates[layout]
        self._progress.stage = "finding the other layouts' ranges"
        in_parallel(self._add_rough_range, [one for one in self.rates if one not in self.ranges])
        while pending := self._next_finalists():
            in_parallel(self.finish, pending)

    def screen(self, layout: Layout) -> Rate:
        """The rate with first-guess settings, in short runs."""
        if layout not in self._screened:
            self._progress.stage = f"screening {layout}, after {len(self._screened)} other layouts"
            groups = self.sizer.groups(layout)
            rate = best_rate(self.runs, groups, precision=_SCREEN_PRECISION, short=True)
            rate = Tuner(self.runs, self.sizer).with_best_hold(rate, _SCREEN_PRECISION)
            self.rates[layout] = self._screened[layout] = rate
        return self._screened[layout]

    def finish(self, layout: Layout) -> None:
        """Tune a layout, and find its rate and range in runs of the full length."""
        runs, machine = self.runs, self.sizer.machine
        final = tuned = self.tune(layout)
        self._progress.stage = f"simulating {layout} at full length"
        if tuned.qps:
            final = best_rate(
                runs, tuned.groups, precision=FINAL_PRECISION, short=False, start=tuned.qps
            )
        self._progress.stage = f"finding the range of {layout}"
        if not final.qps:
            found = range_of(runs, machine, final, precision=PRECISION, short=not tuned.qps)
        elif work_of(final.run) < _DEAR_RUN_WORK:
            found = range_of(runs, machine, final, precision=FINAL_PRECISION, short=False)
        else:  # short runs give the range's ends as shares of the rate
            low_qps, *ends = range_of(runs, machine, tuned, precision=PRECISION, short=True)
            scale = runs.tokens_per_s(final.run) / runs.tokens_per_s(tuned.run)
            found = RateRange(low_qps * final.qps / tuned.qps, *(end * scale for end in ends))
        self.rates[layout], self.ranges[layout] = final, found
        self.finalists.add(layout)

    def _promising(self, layouts: Sequence[Layout], most_work: float) -> list[Layout]:
        self._progress.stage = f"estimating {len(layouts):,} layouts"
        estimator = Estimator(self.runs.reuse, None if self.runs.is_offline else self.runs.bounds)
        groups = {layout: self.sizer.groups(layout) for layout in layouts}
        estimates = {layout: estimator.qps(groups[layout]) for layout in layouts}
        return most_promising(
            layouts,
            estimates.__getitem__,
            lambda layout: short_run_work(self.runs, groups[layout], estimates[layout]),
            most_work,
            _MOST_SCREENED,
        )

    def _leader(self, kind: list[Layout], with_rival: bool = True) -> Layout:
        """The best of one kind of layout, in short runs."""
        *others, leader = sorted((each for each in kind if each in self.rates), key=self.score)
        tried = [
            leader,
            *(each for each in others[-1:] if with_rival and self._rivals(each, leader)),
        ]
        for layout in tried:
            self.rates[layout] = self.tune(layout)
        leader = max(tried, key=self.score)
        tuner = Tuner(self.runs, self.sizer)
        while untried := [each for each in neighbours(leader, kind) if each not in tried]:
            tried.append(layout := untried[0])
            self._progress.stage = f"comparing {layout} with {leader}"
            best = self.rates[leader]
            if rate := tuner.challenge(best, tuner.moved(best.groups, layout)):
                self.rates[leader := layout] = rate
        return leader

    def _rivals(self, layout: Layout, leader: Layout) -> bool:
        """A large machine's runners-up are too dear to tune on the chance that they win."""
        is_small = leader.num_devices <= SMALL_MACHINE
        return is_small and self.score(layout) > max(_RIVAL_SHARE * self.score(leader), 0)

    def tune(self, layout: Layout) -> Rate:
        if layout not in self._tuned:
            rate = self.screen(layout)
            self._progress.stage = f"tuning {layout}"
            if rate.qps and not self.runs.is_offline:
                rate = best_rate(
                    self.runs, rate.groups, precision=PRECISION, short=True, start=rate.run
                )
            self._tuned[layout] = Tuner(self.runs, self.sizer).tuned(rate)
        return self._tuned[layout]

    def _add_rough_range(self, layout: Layout) -> None:
        self.ranges[layout] = range_of(
            self.runs,
            self.sizer.machine,
            self.rates[layout],
            precision=_SCREEN_PRECISION,
            short=True,
        )

    def _next_finalists(self) -> list[Layout]:
        """A short run flatters, so whatever leads, or nearly does, should have had a long one."""
        ranked = self.ranked()
        if ranked[0] not in self.finalists:
            return ranked[:1]
        if (best := self.score(ranked[0])) <= 0:
            return []
        close = [
            each for each in ranked if self.score(each) >= (1 - self.sizer.machine.error) * best
        ]
        wanted = (
            max(ranked, key=lambda each: self.ranges[each].low_tokens_per_s),
            *sorted(close, key=lambda each: -self.ranges[each].low_tokens_per_s),
            max(ranked, key=lambda each: self.ranges[each].high_tokens_per_s),
        )
        affordable = int(_FINALISTS_WORK / work_of(self.rates[ranked[0]].run))
        room = max(min(affordable, _MOST_FINALISTS) - len(self.finalists), 0)
        return [each for each in dict.fromkeys(wanted) if each not in self.finalists][:room]
