"""The best valid rate of given workers."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.plan.costs.steady import Shape, steady_qps
from harness.plan.search.runs import Groups, Run, Runs
from splitserve.policy.step_costs import StepWork

Bound = Literal["TTFT", "TPOT"]

FINAL_PRECISION = 0.004
_LIGHT_LOAD = 0.02  # requests in flight on a worker, below which none meets another


@dataclass(frozen=True)
class Rate:
    run: Run  # at the best valid rate; if there is none, at a load too light to matter
    broken: Bound | None  # the bound that a higher rate misses

    @property
    def qps(self) -> float:
        return self.run.qps if self.run.valid else 0.0

    @property
    def groups(self) -> Groups:
        return self.run.groups


def broken_bound(run: Run) -> Bound:
    return "TTFT" if run.outcome.num_late_ttft > run.outcome.num_late_tpot else "TPOT"


def light_qps(groups: Groups, shape: Shape) -> float:
    first, last = groups[0].costs, groups[-1].costs
    assert first is not None and last is not None
    prefill_ms = first.step_ms(StepWork(math.ceil(shape.prompt), shape.pairs))
    decode_ms = last.step_ms(StepWork(num_decodes=1, num_context_tokens=int(shape.held)))
    return _LIGHT_LOAD * groups[-1].pool.count * 1000 / (prefill_ms + shape.decodes * decode_ms)


def best_rate(
    runs: Runs, groups: Groups, *, precision: float, short: bool, start: float | Run | None = None
) -> Rate:
    """Step away from `start` in growing strides until the verdict changes, then bisect."""
    sustained = steady_qps(groups, runs.reuse.shape(groups))
    if runs.is_offline:
        return Rate(runs.run(groups, sustained, short=short), None)
    lowest = min(light_qps(groups, runs.shape), sustained / 2)
    valid = start if isinstance(start, Run) else None
    invalid: tuple[float, Bound] | None = None
    stride = 2 * precision if start else max(precision, 0.06)
    if isinstance(start, Run):
        qps = start.qps * (1 + stride)
    else:
        qps = max(start or 0.97 * runs.estimate_qps(groups), lowest)
    while True:
        run = runs.run(groups, qps, short=short, stops_early=qps > lowest)
        if run.valid:
            valid = run
        elif qps <= lowest and valid is None:
            return Rate(run, broken_bound(run))
        else:
            invalid = (qps, broken_bound(run))
        if valid and invalid:
            if invalid[0] <= valid.qps * (1 + precision) * 1.0001:
                return Rate(valid, invalid[1])
            qps = math.sqrt(valid.qps * invalid[0])
        elif valid:
            highest = runs.most_qps(groups, run)
            if qps >= highest:
                return Rate(valid, None)
            qps = min(qps * (1 + stride), highest)
        else:
            qps = max(qps / (1 + stride), lowest)
        stride *= 2
