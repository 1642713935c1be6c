"""How long trials take, and how a budget is shared among layouts. Pure."""

import math
import re
from collections.abc import Sequence

import msgspec

from harness.mlperf import rules
from harness.mlperf.sessions import judged_seconds
from harness.models import bounds_of
from harness.results import LoadPoint
from harness.sweep.search import CURVE_DIVISORS
from harness.workload.session_draws import SessionDraws
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

_USUAL_TRIALS = 4  # in a search that starts from a plan
_OVERHEAD_S = 1.5  # starting the load generator
_UNITS_S = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
}
_TERM = re.compile(r"(\d{1,9}(?:\.\d+)?)(second|minute|hour|sec|min|s|m|h)s?", re.ASCII)


class TimeEstimate(msgspec.Struct, frozen=True):
    """How long one layout takes to start, and each of its trials."""

    startup_s: float
    trial_s: float

    def with_trials(self, count: float) -> float:
        return self.startup_s + count * self.trial_s


def parse_budget(budget: str | float | None) -> float:
    """Seconds, from `90`, `90s`, `20 min` or `1h30m`. No budget is an infinite one."""
    if budget is None:
        return math.inf
    text = "".join(str(budget).lower().split())
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    terms = list(_TERM.finditer(text))
    seconds = sum(float(term[1]) * _UNITS_S[term[2]] for term in terms)
    if "".join(term[0] for term in terms) != text or not seconds or text.endswith("ms"):
        raise BadInput(f"cannot read budget {budget!r}: write it like 90s, 20m or 1h30m")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def usual_trials(spec: Spec) -> int:
    if spec.concurrency:
        return len(CURVE_DIVISORS)
    return 1 if spec.scenario == "offline" or spec.sessions else _USUAL_TRIALS


def trial_seconds(spec: Spec, workload: Workload, qps: float, like: LoadPoint | None) -> float:
    """Until the last query is issued, and then answered as fast as in `like`, or at the bounds."""
    if like and like.sessions:
        spec = msgspec.structs.replace(spec, sessions=spec.sessions or like.sessions)
    if rules.num_clients(spec):
        return _closed_loop_seconds(spec, workload, like)
    count = rules.run_length(spec, workload, qps)
    if spec.scenario == "offline":
        return count / qps + _OVERHEAD_S
    is_known = workload.arrivals_s is None and count <= 10_000  # a long schedule is near its mean
    issuing_s = rules.poisson_arrivals_s(spec.seed, qps, count)[-1] if is_known else count / qps
    bounds = bounds_of(spec)
    ttft_ms = min(bounds.ttft_ms, (like and like.ttft_mean_ms) or math.inf)
    tpot_ms = min(bounds.tpot_ms, (like and like.tpot_mean_ms) or math.inf)
    tail_s = (ttft_ms + tpot_ms * int(workload.output_lens.max())) / 1000
    return float(issuing_s) + tail_s + _OVERHEAD_S


def _closed_loop_seconds(spec: Spec, workload: Workload, like: LoadPoint | None) -> float:
    ttft_ms, tpot_ms = (like.ttft_mean_ms or 0, like.tpot_mean_ms or 0) if like else (0, 0)
    answer_s = (ttft_ms + tpot_ms * float(workload.output_lens.mean())) / 1000
    if spec.sessions:
        draws = SessionDraws(workload, spec.seed)
        warming_s = draws.turn_s + draws.settle_s  # a turn of every session fills the caches
        return warming_s + judged_seconds(spec, draws) + answer_s + _OVERHEAD_S
    num_rounds = rules.closed_loop_queries(spec) / rules.num_clients(spec)
    return max(num_rounds * answer_s, (spec.min_duration_s or 0) + answer_s) + _OVERHEAD_S


def time_share(
    left_s: float, estimates: Sequence[TimeEstimate], fewest_trials: float
) -> tuple[float, float]:
    """The seconds that the first layout may take: with a valid result, and without one.

    The time goes to as many layouts, in order, as can each have `fewest_trials`.
    """
    served = [estimates[0]]
    for estimate in estimates[1:]:
        if sum(each.with_trials(fewest_trials) for each in (*served, estimate)) > left_s:
            break
        served.append(estimate)
    weights = [each.with_trials(fewest_trials) for each in served]
    soft_s = left_s * weights[0] / sum(weights)
    return soft_s, max(soft_s, left_s - sum(each.with_trials(1.5) for each in served[1:]))
