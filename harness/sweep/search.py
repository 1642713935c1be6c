"""The search for the highest valid rate. Pure: the trials so far decide the next rate."""

import math
from collections.abc import Sequence
from enum import StrEnum

from harness.mlperf.verdict import Trial

MAX_TRIALS = 24
_MAX_FAILURES = 3  # with nothing valid; a failure under load may be overload, but not for ever
_MAX_STEP = 4.0
_MAX_STEP_DOWN = 1.6  # a rate too high is stopped early, but one too low makes a long trial
_OFFLINE_MARGIN = 1.1  # a longer Offline run fills batches better, so it is faster still


class StopReason(StrEnum):
    CONVERGED = "converged"
    NO_RATE = "no rate can be valid"
    TOO_SHORT = "runs this short cannot overload it: raise --min-duration-s or --min-queries"
    TRIAL_LIMIT = f"the limit of {MAX_TRIALS} trials was reached"
    OUT_OF_TIME = "the budget ran out"


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    return max((each for each in trials if each.valid), key=lambda each: each.qps, default=None)


def nearest_miss(trials: Sequence[Trial]) -> Trial | None:
    """The slowest trial that did not pass, above every one that did."""
    floor = max((each.target_qps for each in trials if each.valid), default=0.0)
    above = (each for each in trials if not each.valid and each.target_qps > floor)
    return min(above, key=lambda each: each.target_qps, default=None)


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
    if best and (offline or (miss and miss.qps <= best.qps * (1 + precision) * 1.001)):
        return StopReason.CONVERGED
    if len(trials) >= MAX_TRIALS:
        return StopReason.TRIAL_LIMIT
    if offline:
        last = trials[-1]
        return rounded(last.qps * _OFFLINE_MARGIN if last.outcome == "too short" else start_qps)
    if best and miss:
        middle = rounded(math.sqrt(best.qps * miss.qps))
        return middle if best.qps < middle < miss.qps else StopReason.CONVERGED
    # A good plan is confirmed by two trials. After a poor one, each step is the last one squared.
    step = min((1 + max(precision, 0.01)) ** min(2 ** (len(trials) - 1), 256), _MAX_STEP)
    if best:
        return _higher(trials, best, step, trials_left)
    assert miss
    # A single miss with nothing else in flight may be the machine's noise.
    if sum(each.uncontended and each.outcome in ("too slow", "overloaded") for each in trials) >= 2:
        return StopReason.NO_RATE
    return rounded(miss.qps / max(min(step, _MAX_STEP_DOWN), _caution(trials_left) ** -1.5))


def _higher(
    trials: Sequence[Trial], best: Trial, step: float, trials_left: float
) -> float | StopReason:
    if any(
        2 * each.qps <= best.qps and 1.1 * each.tokens_per_s > best.tokens_per_s for each in trials
    ):
        return StopReason.TOO_SHORT  # the whole run has become one burst
    if best.uncontended:
        step = max(step, 2.0)
    elif best.pressure < 0.25 or trials_left < 4:
        step = max(step, 1.2)
    return rounded(best.qps * step)


def _caution(trials_left: float) -> float:
    return 0.6 if trials_left < 2 else 0.8 if trials_left < 3 else 0.9 if trials_left < 5 else 1.0


def rounded(qps: float) -> float:
    return float(f"{qps:.4g}")


Ending = StopReason  # the former name, until the benchmarks have changed over
