"""Runs a sweep's winner again as `deploy` would write it, with admission on.

The search sheds nothing, so that it finds the engines' own limit. A deployment does shed, and
a user must know that it takes the rate that was measured.
"""

from collections.abc import Sequence

from harness.mlperf.verdict import Trial, load_in_words
from harness.sweep.rate_search import RateSearch
from harness.sweep.search import rounded, searches_bounds
from splitserve.config.spec import Spec

# The best rate passed once, at the edge, and may miss by chance the next time.
_SHARES_OF_BEST = (1.0, 0.9, 0.8)


def next_confirming_load(best: Trial, trials: Sequence[Trial], spec: Spec) -> float | None:
    """A rate, or sessions. None once a trial has passed, or none is left to try."""
    shares = _SHARES_OF_BEST if searches_bounds(spec) else _SHARES_OF_BEST[:1]
    if len(trials) >= len(shares) or any(each.valid for each in trials):
        return None
    return rounded(best.target_load * shares[len(trials)])


def confirm(search: RateSearch, best: Trial) -> None:
    """Go on from the trials in the search's folder, for as long as its deadline allows."""
    while load := next_confirming_load(best, search.folders.finished(), search.spec):
        if not search.has_time_for(load, best, has_result=False):
            return
        search.trial(load, best.concurrency, round(load) if best.sessions else None)


def confirmation_in_words(best: Trial, trials: Sequence[Trial]) -> str:
    if not trials:
        return "It has not yet been confirmed with the settings that `deploy` writes."
    last, deployed = trials[-1], "As `deploy` writes it, with admission on,"
    load = load_in_words(last.qps, last)
    if not last.valid:
        return f"Not confirmed. {deployed} it was not valid {load}: {last.reason.rstrip('.')}."
    if last.concurrency:
        return f"{deployed} it refused nothing {load}, and gave {last.tokens_per_s:,.1f} tokens/s."
    if len(trials) == 1:
        return f"{deployed} it was valid again {load}."
    again = f"with {best.sessions:,}" if best.sessions else f"at {best.qps:.4g}"
    return f"{deployed} it was valid {load}, but not again {again}: {trials[0].reason}."
