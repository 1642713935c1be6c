"""The layouts of given devices, by the most load that each takes.

Aggregated layouts, splits and hybrids each get a search of their own, so that none is the underdog
only because it was tuned less.
"""

import itertools

from msgspec import structs

from harness.plan.costs.calibration import Correction
from harness.plan.costs.steady import Floats
from harness.plan.loads.run import NO_PROMPTS, SCREENING, TUNING
from harness.plan.progress import in_parallel
from harness.plan.search.best_first import Search
from harness.plan.search.candidates import Candidates, Ints, complexity
from harness.plan.search.estimates import PoolEstimates
from harness.plan.search.trials import Trials
from splitserve.config.layout import Layout, Role

_MOST_SCREENED = 28  # of each kind: every layout of eight devices, for a dense model
_SCREENING_WORK = 900_000
_MOST_FINALISTS, _FINALISTS_WORK = 8, 2_000_000  # beyond the best of each kind
_MATCHED_SHARE = 0.93  # a split that is this near its hybrid would match it, once tuned


class MostLoad:
    def costs(self, devices: Ints, qps: Floats) -> Floats:
        return -qps

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        run = trials.tune(layout)
        return run.qps * trials.load.counts(run)

    finished_qps = tuned_qps  # a plan runs its leaders at full length once it has them all


def ranked(trials: Trials) -> list[Layout]:
    return sorted(trials.runs, key=lambda each: (-trials.score(each), complexity(each)))


def try_roughly(trials: Trials, candidates: Candidates, *, widely: bool = False) -> list[Layout]:
    """The best of each kind, tuned in short runs. `widely` also screens those that cannot win."""
    estimates = PoolEstimates(trials, Correction())

    def leader(rivals: Candidates) -> Layout:
        search = Search(trials, estimates, rivals, MostLoad(), most_tuned=1 + widely)
        search.best()
        work = 0.0
        for layout in itertools.islice(search.untried(), _MOST_SCREENED if widely else 1):
            if (work := work + trials.screen(layout).work) > _SCREENING_WORK:
                break
        return _climbed(trials, rivals)

    return in_parallel(leader, candidates.rivals())


def try_all(trials: Trials, candidates: Candidates) -> None:
    """Finish the best of each kind and whatever comes near the best. All rows get a range."""
    leaders = try_roughly(trials, candidates, widely=True)
    in_parallel(trials.finish, [each for each in leaders if not _is_redundant(trials, each)])
    for layout in [each for each in trials.runs if _is_redundant(trials, each)]:
        if layout not in trials.finished:
            del trials.runs[layout]

    least = max(each.low_tokens_per_s for each in trials.ranges.values())

    def add_range(layout: Layout) -> None:
        run = trials.runs[layout]
        if not trials.load.is_worth_tuning(run):
            trials.finish(layout)
        elif least and trials.score(layout) < least:  # it cannot lead at the low end
            trials.ranges[layout] = trials.estimated_range_of(run)
        else:
            trials.ranges[layout] = trials.range_of(run, SCREENING)

    trials.progress.stage = "finding the other layouts' ranges"
    in_parallel(add_range, [each for each in trials.runs if each not in trials.ranges])
    while pending := _next_finalists(trials):
        in_parallel(trials.finish, pending)


def _climbed(trials: Trials, rivals: Candidates) -> Layout:
    """Screening is too coarse to choose among neighbours, so they try the leader's settings."""
    leader = max((each for each in rivals.layouts() if each in trials.runs), key=trials.score)
    best, tried = trials.tune(leader), {leader}
    while untried := [each for each in rivals.neighbours(leader) if each not in tried]:
        tried.add(layout := untried[0])
        trials.progress.stage = f"comparing {layout} with {leader}"
        if run := trials.load.challenge(best, trials.tuner.moved(best.groups, layout), TUNING):
            trials.runs[leader := layout] = best = run
    return leader


def _is_redundant(trials: Trials, layout: Layout) -> bool:
    """A hybrid whose workers keep no prompts is only its split again, and less simple."""
    split = Layout(layout.prefill, structs.replace(layout.decode, role=Role.DECODE))
    if not layout.is_hybrid or split not in trials.runs:
        return False
    is_matched = trials.score(split) >= _MATCHED_SHARE * trials.score(layout) > 0
    return is_matched and trials.runs[layout].local_share < NO_PROMPTS


def _next_finalists(trials: Trials) -> list[Layout]:
    """A short run flatters, so whatever leads, or nearly does, should have had a long one."""
    order, ranges = ranked(trials), trials.ranges
    if order[0] not in trials.finished:
        return order[:1]
    if (best := trials.score(order[0])) <= 0:
        return []
    close = [each for each in order if trials.score(each) >= (1 - trials.question.error) * best]
    wanted = (
        max(order, key=lambda each: ranges[each].low_tokens_per_s),
        *sorted(close, key=lambda each: -ranges[each].low_tokens_per_s),
        max(order, key=lambda each: ranges[each].high_tokens_per_s),
    )
    affordable = int(_FINALISTS_WORK / trials.runs[order[0]].work)
    room = max(min(affordable, _MOST_FINALISTS) - len(trials.finished), 0)
    return [each for each in dict.fromkeys(wanted) if each not in trials.finished][:room]
