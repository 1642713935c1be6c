"""Chooses the next rate, concurrency or number of sessions from the trials so far. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from harness.mlperf.rules import MAX_STREAMS, ignores_bounds, num_clients
from harness.mlperf.verdict import Trial
from splitserve.config.spec import Spec

MAX_TRIALS = 24
_MAX_FAILURES = 3  # a search with no valid trial gives up after so many failed ones
_MAX_STEP = 4.0
_MAX_STEP_DOWN = 1.6  # a rate too high is stopped early, but one too low makes a long trial
CURVE_DIVISORS = (1, 2, 4)  # a closed loop also runs with fewer clients, for the report's curve
_FIRST_SESSIONS = 16
_OFFLINE_MARGIN = 1.1  # a longer Offline run fills batches better, so it is faster still


class StopReason(StrEnum):
    CONVERGED = "converged"
    NO_RATE = "no rate can be valid"
    TOO_SHORT = "runs this short cannot overload it: raise --min-duration-s or --min-queries"
    TRIAL_LIMIT = f"the limit of {MAX_TRIALS} trials was reached"
    SESSION_LIMIT = f"the limit of {MAX_STREAMS:,} sessions was reached"
    OUT_OF_TIME = "the budget ran out"
    UNREACHABLE = "the endpoint stopped answering"


@dataclass(frozen=True)
class SearchResult:
    trials: tuple[Trial, ...]
    stop_reason: StopReason
    concurrency: int | None = None  # if set, only a trial with so many clients can be the result
    ignores_bounds: bool = False  # a trial that is too slow can be the best

    @property
    def best(self) -> Trial | None:
        passing = ("valid", "too slow") if self.ignores_bounds else ("valid",)
        passed = (each for each in self._eligible if each.outcome in passing)
        return max(passed, key=lambda each: each.load, default=None)

    @property
    def shown(self) -> Trial | None:
        """The best valid trial; failing that the nearest miss, which has figures if any has."""
        eligible = self._eligible
        with_figures = [each for each in eligible if each.has_figures]
        return self.best or nearest_miss(with_figures) or nearest_miss(eligible)

    @property
    def _eligible(self) -> list[Trial]:
        return [each for each in self.trials if self.concurrency in (None, each.concurrency)]


def searches_bounds(spec: Spec) -> bool:
    """Whether the load is raised until it breaks a bound, rather than given."""
    return spec.scenario != "offline" and not num_clients(spec)


def result_so_far(trials: Sequence[Trial], spec: Spec) -> SearchResult:
    """Stored trials as a result. A search that has not ended counts as out of time."""
    if spec.concurrency:
        upcoming: float | StopReason = next_concurrency(trials, spec.concurrency)
    elif any(each.sessions for each in trials):
        upcoming = next_sessions(trials, spec, None)
    else:
        upcoming = next_rate(trials, 1.0, spec.precision, offline=spec.scenario == "offline")
    stop_reason = upcoming if isinstance(upcoming, StopReason) else StopReason.OUT_OF_TIME
    return SearchResult(tuple(trials), stop_reason, spec.concurrency, ignores_bounds(spec))


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    return max((each for each in trials if each.valid), key=lambda each: each.load, default=None)


def nearest_miss(trials: Sequence[Trial]) -> Trial | None:
    """The slowest trial that did not pass, above every one that did."""
    floor = max((each.target_load for each in trials if each.valid), default=-1.0)
    above = (each for each in trials if not each.valid and each.target_load > floor)
    return min(above, key=lambda each: each.target_load, default=None)


def next_concurrency(trials: Sequence[Trial], concurrency: int) -> int | StopReason:
    if _cannot_run(trials):
        return StopReason.NO_RATE
    done = {each.concurrency for each in trials if each.has_figures}
    wanted = (max(1, concurrency // divisor) for divisor in CURVE_DIVISORS)
    return next((count for count in wanted if count not in done), StopReason.CONVERGED)


def _cannot_run(trials: Sequence[Trial]) -> bool:
    outcomes = [each.outcome for each in trials]
    return "refused" in outcomes or outcomes.count("failed") >= _MAX_FAILURES


def next_sessions(
    trials: Sequence[Trial], spec: Spec, planned: float | None, trials_left: float = math.inf
) -> int | StopReason:
    """The spec's own number, once; else the search for a rate, in whole numbers."""
    if spec.sessions:
        if any(each.has_figures for each in trials):
            return StopReason.CONVERGED
        return StopReason.NO_RATE if _cannot_run(trials) else spec.sessions
    best, miss = best_trial(trials), nearest_miss(trials)
    # With no plan to confirm, the steps are wide until the limit lies between two trials.
    precision = spec.precision if planned or (best and miss) else 1.0
    wanted = next_rate(trials, planned or _FIRST_SESSIONS, precision, trials_left=trials_left)
    if isinstance(wanted, StopReason):
        return wanted
    if trials and trials[-1].process_died and wanted == trials[-1].sessions:
        return round(wanted)
    least, most = round(best.load) + 1 if best else 1, round(miss.load) - 1 if miss else MAX_STREAMS
    if least <= most:
        return min(max(round(wanted), least), most)
    if not miss:
        return StopReason.SESSION_LIMIT
    return StopReason.CONVERGED if best else StopReason.NO_RATE


def next_rate(
    trials: Sequence[Trial],
    start_qps: float,
    precision: float,
    *,
    offline: bool = False,
    trials_left: float = math.inf,
) -> float | StopReason:
    """`trials_left` is how many more the budget affords: with few, any valid result comes first."""
    if not trials:
        return rounded(start_qps if offline else start_qps * _caution(trials_left))
    if trials[-1].outcome in ("refused", "too few queries"):
        return StopReason.NO_RATE
    best, miss = best_trial(trials), nearest_miss(trials)
    if not best and sum(each.outcome == "failed" for each in trials) >= _MAX_FAILURES:
        return StopReason.NO_RATE
    last = trials[-1]
    # A process may be killed for a cause that has nothing to do with the rate.
    if last.process_died and sum(each.target_load == last.target_load for each in trials) == 1:
        return last.target_load
    if best and (offline or (miss and miss.load <= best.load * (1 + precision) * 1.001)):
        return StopReason.CONVERGED
    if len(trials) >= MAX_TRIALS:
        return StopReason.TRIAL_LIMIT
    if offline:
        return rounded(last.qps * _OFFLINE_MARGIN if last.outcome == "too short" else start_qps)
    if best and miss:
        middle = rounded(math.sqrt(best.load * miss.load))
        return middle if best.load < middle < miss.load else StopReason.CONVERGED
    # A good plan is confirmed by two trials. After a poor one, each step is the last one squared.
    step = min((1 + max(precision, 0.01)) ** min(2 ** (len(trials) - 1), 256), _MAX_STEP)
    if best:
        return _higher(trials, best, step, trials_left)
    assert miss
    # A single miss with nothing else in flight may be the machine's noise.
    if sum(each.uncontended and each.outcome in ("too slow", "overloaded") for each in trials) >= 2:
        return StopReason.NO_RATE
    return rounded(miss.load / max(min(step, _MAX_STEP_DOWN), _caution(trials_left) ** -1.5))


def _higher(
    trials: Sequence[Trial], best: Trial, step: float, trials_left: float
) -> float | StopReason:
    if not best.sessions and any(
        2 * each.qps <= best.qps and 1.1 * each.tokens_per_s > best.tokens_per_s for each in trials
    ):
        return StopReason.TOO_SHORT  # the whole run has become one burst
    if best.uncontended:
        step = max(step, 2.0)
    elif best.pressure < 0.25 or trials_left < 4:
        step = max(step, 1.2)
    return rounded(best.load * step)


def _caution(trials_left: float) -> float:
    return 0.6 if trials_left < 2 else 0.8 if trials_left < 3 else 0.9 if trials_left < 5 else 1.0


def rounded(qps: float) -> float:
    return float(f"{qps:.4g}")
