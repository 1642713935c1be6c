"""A prediction again, with step costs at the edges of the planner's out-of-sample error."""

from typing import NamedTuple

from msgspec import structs

from harness.plan.costs.calibration import Correction
from harness.plan.costs.machines import Machine
from harness.plan.search.rate import Rate, best_rate
from harness.plan.search.runs import Groups, Runs


class RateRange(NamedTuple):
    """An end is 0 where no rate is valid."""

    low_qps: float
    low_tokens_per_s: float
    high_tokens_per_s: float


def at_edge(groups: Groups, edge: Correction) -> Groups:
    """The same settings, since those are what is deployed, on a faster or slower machine."""
    return tuple(
        structs.replace(group, costs=group.costs and edge.apply(group.costs)) for group in groups
    )


def rate_at_edge(
    runs: Runs, rate: Rate, edge: Correction, *, precision: float, short: bool
) -> Rate:
    groups = at_edge(rate.groups, edge)
    if runs.is_offline:  # one length for all, since a longer run loses less to its tail
        return Rate(runs.run(groups, rate.qps, length=len(rate.run.queries.arrivals_ms)), None)
    before = runs.estimate_qps(rate.groups)
    start = rate.qps * runs.estimate_qps(groups) / before if before else 0.0
    return best_rate(runs, groups, precision=precision, short=short, start=start or None)


def range_of(
    runs: Runs, machine: Machine, rate: Rate, *, precision: float, short: bool
) -> RateRange:
    """`rate` was found in runs of the same kind. The range always includes it."""
    fast, slow = machine.edges
    high = rate_at_edge(runs, rate, fast, precision=precision, short=short)
    if not rate.qps:
        return RateRange(0.0, 0.0, _tokens_per_s(runs, high))
    low = rate_at_edge(runs, rate, slow, precision=precision, short=short)
    middle = _tokens_per_s(runs, rate)
    return RateRange(
        min(low.qps, rate.qps),
        min(_tokens_per_s(runs, low), middle),
        max(_tokens_per_s(runs, high), middle),
    )


def _tokens_per_s(runs: Runs, rate: Rate) -> float:
    return runs.tokens_per_s(rate.run) if rate.qps else 0.0
