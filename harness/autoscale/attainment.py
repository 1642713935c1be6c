"""The share of requests within both bounds, by simulating stretches of the traffic.

The time is cut into stretches in which the fleet does not change. Each is simulated request by
request, as it would be served, after a lead-in that fills the batches. A refused request is late.
If there are too many to simulate, stretches are drawn at random, the more often the nearer they are
to the fleet's capacity, and weighted by the inverse of that chance. So the capacity decides only
where to look: if it is wrong, the figure is noisier but not biased.
"""

import dataclasses
import math
import operator

import numpy as np
from numpy.typing import NDArray

from harness.autoscale.capacity import Capacity
from harness.autoscale.sample import Mix
from harness.autoscale.settings import Autoscaling, Counts
from harness.autoscale.traffic import Traffic
from harness.plan.costs.steady import Floats
from harness.plan.progress import in_parallel
from harness.plan.simulator.run import simulate
from splitserve.policy.dispatcher import CAP_BOUNDS

Ints = NDArray[np.int64]

MOST_REQUESTS = 2_000_000
_STRETCH_LEAD_INS = 2
_WARMING_REQUESTS = 1000  # of a lead-in, where prompts share prefixes
_RISKY_LOAD, _LEAST_RISK = 0.9, 0.003  # what guides the draw


@dataclasses.dataclass(frozen=True)
class Stretches:
    firsts: Ints  # ticks
    ends: Ints
    requests: Ints
    mixes: list[Mix]
    lead_in: int  # ticks


def stretches_of(capacity: Capacity, traffic: Traffic, ready: Ints | None = None) -> Stretches:
    """Those with any request. `ready` has each tick's `Counts`, if they change."""
    bounds, num_ticks = capacity.settings.bounds, len(traffic.arrivals)
    answer = traffic.answer_tokens.sum() / traffic.arrivals.sum()
    lead_in_ms = 2 * answer * bounds.tpot_ms + CAP_BOUNDS * bounds.ttft_ms
    lead_in = math.ceil(lead_in_ms / 1000 / traffic.tick_s)
    if capacity.workload.prefixes:
        lead_in = max(lead_in, math.ceil(_WARMING_REQUESTS / traffic.arrivals.mean()))
    firsts = np.arange(0, num_ticks, _STRETCH_LEAD_INS * lead_in)
    if ready is not None:
        firsts = np.union1d(firsts, 1 + np.flatnonzero(np.diff(ready, axis=0).any(axis=1)))
    columns = (traffic.arrivals, traffic.prompt_tokens, traffic.answer_tokens)
    requests, *tokens = (np.add.reduceat(column, firsts) for column in columns)
    kept = requests > 0
    means = zip(*((each[kept] / requests[kept]).tolist() for each in tokens), strict=True)
    mixes = [capacity.rounded(Mix(*mean)) for mean in means]
    ends = np.append(firsts[1:], num_ticks)
    return Stretches(firsts[kept], ends[kept], requests[kept], mixes, lead_in)


def loads_of(capacity: Capacity, traffic: Traffic, stretches: Stretches, fleets: Ints) -> Floats:
    """Each stretch's rate over the capacity of its row of `fleets`."""
    pairs = zip(fleets.tolist(), stretches.mixes, strict=True)
    most = np.array([capacity.qps(Counts(*counts), mix) for counts, mix in pairs])
    qps = stretches.requests / (stretches.ends - stretches.firsts) / traffic.tick_s
    return np.asarray(qps / np.maximum(most, 1e-9))


def attainment(
    capacity: Capacity,
    traffic: Traffic,
    stretches: Stretches,
    fleets: Ints,
    most_requests: float = MOST_REQUESTS,
) -> float:
    """`fleets` has the ready workers of each stretch."""
    loads, requests = loads_of(capacity, traffic, stretches, fleets), stretches.requests
    risks = _LEAST_RISK + np.maximum(1 - _RISKY_LOAD / loads, 0)
    before = np.append(0, np.cumsum(traffic.arrivals))
    starts = np.maximum(stretches.firsts - stretches.lead_in, 0)
    chances = _chances(requests * risks, before[stretches.ends] - before[starts], most_requests)
    # Evenly through the stretches in order of load, which is steadier than independent draws.
    order = np.argsort(loads, kind="stable")
    drawn = order[np.diff(np.floor(np.cumsum(chances[order]) + 0.5), prepend=0) > 0]

    def late_in(index: int) -> int:
        ticks = int(starts[index]), int(stretches.firsts[index]), int(stretches.ends[index])
        return num_late(capacity.settings, traffic, Counts(*fleets[index].tolist()), *ticks)

    late = np.array(in_parallel(late_in, drawn.tolist()))
    return max(1 - float((late / chances[drawn]).sum() / requests.sum()), 0.0)


def num_late(
    settings: Autoscaling, traffic: Traffic, counts: Counts, start: int, first: int, end: int
) -> int:
    """Of the requests of the ticks from `first` to `end`, after a lead-in from `start`."""
    judged = int(traffic.arrivals[first:end].sum())
    if any(map(operator.lt, counts, settings.fewest)):
        return judged
    # Later arrivals still slow the judged answers, so one more tick follows.
    queries, bounds = traffic.queries(start, end + 1), settings.bounds
    outcome = simulate(
        settings.running(counts), bounds, queries, may_refuse=True, delivery_ms=settings.delivery_ms
    )
    skipped = int(traffic.arrivals[start:first].sum())
    rows = slice(skipped, skipped + judged)
    ttft_ms, gaps = outcome.ttft_ms[rows], queries.output_lens[rows] - 1
    is_on_time = ttft_ms <= bounds.ttft_ms
    is_on_time &= outcome.latency_ms[rows] <= ttft_ms + bounds.tpot_ms * gaps + 1e-6
    return judged - int(is_on_time.sum())


def _chances(weights: Floats, costs: Ints, budget: float) -> Floats:
    """In proportion to the weights, up to 1, so that the expected cost is the budget.

    However large the stretches are, one is drawn.
    """
    if costs.sum() <= budget:
        return np.ones(len(costs))
    low, high = 1 / weights.sum(), 1 / weights.min()
    for _ in range(40):
        middle = math.sqrt(low * high)
        is_over = np.minimum(middle * weights, 1) @ costs > budget
        low, high = (low, middle) if is_over else (middle, high)
    return np.asarray(np.minimum(low * weights, 1))
