"""Find the best layout: prune by arithmetic, screen and tune in short runs, finish at full length.

Aggregated layouts, splits and hybrids each go through all of this, so that none is the underdog
only because it was tuned less.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.plan.parallel import in_parallel
from harness.plan.search.candidates import KINDS, kind_of, neighbours
from harness.plan.search.rate import FINAL_PRECISION, Rate, best_rate
from harness.plan.search.runs import Groups, Runs
from harness.plan.search.settings import Sizer
from harness.plan.search.tuning import PRECISION, SMALL_MACHINE, Tuner
from splitserve.config.layout import Layout

_SCREEN_PRECISION = 0.04
_MOST_SCREENED = 64  # enough for every layout of eight devices
_SCREENED_QUERIES = 1_500_000  # beyond that many layouts, what each kind may spend on first runs
_FEWEST_SCREENED = 2  # of each kind
_RIVAL_SHARE = 0.93  # tuning can lift a layout that is this near the best of its kind
_MOST_FINALISTS = 6


@dataclass
class Search:
    runs: Runs
    sizer: Sizer
    rates: dict[Layout, Rate] = field(default_factory=dict)
    finalists: set[Layout] = field(default_factory=set)

    def score(self, layout: Layout) -> float:
        """Tokens/s; or, below zero, how badly a layout with no valid rate misses its bounds."""
        run = self.rates[layout].run
        if run.valid:
            return self.runs.tokens_per_s(run)
        # To two figures, so that of equal misses the simplest layout is the nearest.
        return -float(f"{self.runs.pressure(self.runs.point(run)):.2g}")

    def ranked(self) -> list[Layout]:
        return sorted(self.rates, key=lambda each: (-self.score(each), KINDS.index(kind_of(each))))

    def try_each(self, layouts: Sequence[Layout]) -> None:
        """Tune and finish every one of these."""
        self._screen(layouts)
        in_parallel(self._finish, layouts)

    def try_best(self, layouts: Sequence[Layout], *, roughly: bool = False) -> None:
        """`roughly` tries only the likeliest few, and leaves out the runs at full length."""
        self._screen(self._promising(layouts, roughly))
        kinds = [[layout for layout in layouts if kind_of(layout) == kind] for kind in KINDS]
        in_parallel(
            lambda kind: self._lead(kind, roughly), [kind for kind in reversed(kinds) if kind]
        )
        while not roughly and (first := self.ranked()[0]) not in self.finalists:
            self._finish(first, tunes=len(self.finalists) < _MOST_FINALISTS)
        if not roughly:
            self._finish_close()

    def _finish_close(self) -> None:
        """A short run flatters, so what is called too close to call should have had a long one."""
        first, *rest = self.ranked()
        least = (1 - self.sizer.machine.error) * self.score(first)
        close = [each for each in rest if each not in self.finalists and self.score(each) >= least]
        if least > 0 and first.num_devices <= SMALL_MACHINE:
            in_parallel(lambda each: self._finish(each, tunes=False), close[:_MOST_FINALISTS])

    def _promising(self, layouts: Sequence[Layout], roughly: bool) -> list[Layout]:
        if len(layouts) <= _MOST_SCREENED and not roughly:
            return list(layouts)
        groups = {layout: self.sizer.groups(layout) for layout in layouts}
        estimates = {layout: self.runs.estimate_qps(groups[layout]) for layout in layouts}
        # Where the bounds rule everything out, the widest workers come nearest.
        ranked = sorted(layouts, key=lambda each: (-estimates[each], -each.decode.tp))
        chosen = []
        for kind in KINDS:
            spent = 0
            for place, layout in enumerate(each for each in ranked if kind_of(each) == kind):
                spent += self.runs.short_length(groups[layout], estimates[layout])
                is_dear = roughly or spent > _SCREENED_QUERIES or place >= _MOST_SCREENED // 3
                if place >= _FEWEST_SCREENED and is_dear:
                    break
                chosen.append(layout)
        return chosen

    def _screen(self, layouts: Sequence[Layout]) -> None:
        def screen(groups: Groups) -> Rate:
            return best_rate(self.runs, groups, precision=_SCREEN_PRECISION, short=True)

        rates = in_parallel(screen, [self.sizer.groups(layout) for layout in layouts])
        self.rates.update(zip(layouts, rates, strict=True))

    def _lead(self, kind: list[Layout], roughly: bool) -> None:
        """Find the best of one kind of layout."""
        tuner = Tuner(self.runs, self.sizer)
        screened = sorted((each for each in kind if each in self.rates), key=self.score)
        leader = screened.pop()
        rivals = [each for each in screened[-1:] if not roughly and self._rivals(each, leader)]
        for layout in (leader, *rivals):
            self._tune(layout)
        leader = tuned = max((leader, *rivals), key=self.score)
        tried = {leader, *rivals}
        while untried := [each for each in neighbours(leader, kind) if each not in tried]:
            tried.add(layout := untried[0])
            best = self.rates[leader]
            if rate := tuner.challenge(best, tuner.moved(best.groups, layout)):
                self.rates[leader := layout] = rate
        if not roughly:
            self._finish(leader, tunes=leader != tuned)

    def _rivals(self, layout: Layout, leader: Layout) -> bool:
        """A large machine's runners-up differ from its leader only by a worker or two."""
        is_small = leader.num_devices <= SMALL_MACHINE
        return is_small and self.score(layout) > max(_RIVAL_SHARE * self.score(leader), 0)

    def _tune(self, layout: Layout) -> None:
        rate = self.rates[layout]
        if rate.qps and not self.runs.is_offline:
            rate = best_rate(
                self.runs, rate.groups, precision=PRECISION, short=True, start=rate.run
            )
        self.rates[layout] = Tuner(self.runs, self.sizer).tuned(rate)

    def _finish(self, layout: Layout, tunes: bool = True) -> None:
        if tunes:
            self._tune(layout)
        rate = self.rates[layout]
        if rate.qps:
            self.rates[layout] = best_rate(
                self.runs, rate.groups, precision=FINAL_PRECISION, short=False, start=rate.qps
            )
        self.finalists.add(layout)
