"""When no layout meets the bounds: the nearest bounds that one does meet."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from harness.mlperf import rules
from harness.plan.costs.calibration import Correction
from harness.plan.costs.steady import tokens_a_step
from harness.plan.parallel import in_parallel
from harness.plan.search.candidates import complexity
from harness.plan.search.error_range import at_edge
from harness.plan.search.layout_search import LayoutSearch
from harness.plan.search.pruning import most_promising
from harness.plan.search.rate import light_qps
from harness.plan.search.runs import Run, Runs
from harness.plan.search.settings import Sizer
from harness.plan.search.token_budget import idle_prefill_ms
from splitserve.config.deployment import Bounds
from splitserve.config.layout import Layout
from splitserve.policy.step_costs import StepWork

_MOST_STEPS = 8


def nearest_bounds(
    runs: Runs, sizer: Sizer, layouts: Sequence[Layout], edge: Correction | None = None
) -> list[str]:
    """Nearest is by the product of the two bounds' factors. The advice has been simulated.

    With an `edge`, the bounds hold with step costs at that edge of the planner's error.
    """
    asked = runs.bounds
    quickest = most_promising(
        layouts, lambda each: -_distance(asked, _idle_latencies(sizer, each)), lambda _: 1, 0, 0
    )
    found = in_parallel(lambda layout: _loosened(runs, sizer, layout, edge, short=True), quickest)
    options = [(each, layout) for each, layout in zip(found, quickest, strict=True) if each]
    options.sort(key=lambda pair: (_distance(asked, pair[0].runs.bounds), complexity(pair[1])))
    for rough, layout in options:
        search = _loosened(rough.runs, sizer, layout, edge, short=False)
        if search and (rate := search.screen(layout)).qps and search.runs.bounds != asked:
            bounds = search.runs.bounds
            flags = [f"--ttft-ms {bounds.ttft_ms:g}"] * (bounds.ttft_ms > asked.ttft_ms)
            flags += [f"--tpot-ms {bounds.tpot_ms:g}"] * (bounds.tpot_ms > asked.tpot_ms)
            return [
                f"The nearest that works is {' '.join(flags)}, where {layout} serves about "
                f"{search.runs.tokens_per_s(rate.run):,.0f} tokens/s."
            ]
    return []


def _distance(asked: Bounds, other: Bounds) -> float:
    return max(other.ttft_ms / asked.ttft_ms, 1) * max(other.tpot_ms / asked.tpot_ms, 1)


def _idle_latencies(sizer: Sizer, layout: Layout) -> Bounds:
    """Of one long request alone, whatever the settings."""
    shape, first, last = sizer.shape, layout.pools[0], layout.decode
    prefill, decode = (sizer.machine.costs(layout, pool, shape) for pool in (first, last))
    groups = sizer.groups(layout)
    engine, long_prompt = groups[-1].engine, sizer.shape_on(*groups).long_prompt
    step_ms = decode.step_ms(StepWork(num_decodes=1, num_context_tokens=int(shape.held)))
    return Bounds(
        idle_prefill_ms(prefill, long_prompt, sizer.machine.most_num_tokens),
        step_ms / tokens_a_step(engine.num_drafts, engine.acceptance) * bool(shape.decodes),
    )


def _loosened(
    runs: Runs, sizer: Sizer, layout: Layout, edge: Correction | None, *, short: bool
) -> LayoutSearch | None:
    """Loosen the bound that is missed by more, until a nearly idle run passes.

    One at a time, because settings follow the bounds: those chosen for an impossible TPOT are bad
    for a TTFT that could be met.
    """
    for _ in range(_MOST_STEPS):
        sizer = Sizer(runs.spec, sizer.machine, runs.workload)
        groups = at_edge(sizer.groups(layout), edge or Correction())
        run = runs.run(groups, light_qps(groups, runs.shape), short=short)
        if run.valid:
            return LayoutSearch(runs, sizer)
        bounds, needed = runs.bounds, _passing_bounds(run, runs.bounds.percentile)
        idle = _idle_latencies(sizer, layout)
        is_tpot = needed.tpot_ms / bounds.tpot_ms > needed.ttft_ms / bounds.ttft_ms
        if is_tpot or idle.tpot_ms > bounds.tpot_ms:
            tpot_ms = idle.tpot_ms if idle.tpot_ms > bounds.tpot_ms else needed.tpot_ms
            spec = structs.replace(runs.spec, tpot_ms=_round_up(tpot_ms))
        else:
            spec = structs.replace(runs.spec, ttft_ms=_round_up(needed.ttft_ms))
        runs = Runs(spec, runs.workload)
    return None


def _passing_bounds(run: Run, percentile: float) -> Bounds:
    """The tightest that leave no more queries late than LoadGen allows."""
    ttft_ms, latency_ms, outputs = (
        column[run.queries.judged]
        for column in (run.outcome.ttft_ms, run.outcome.latency_ms, run.queries.output_lens)
    )
    tpot_ms = (latency_ms - ttft_ms) / np.maximum(outputs - 1, 1)
    allowed = (rules.max_late(run.full_length, percentile) or 0) * len(outputs) // run.full_length
    return Bounds(float(np.sort(ttft_ms)[-1 - allowed]), float(np.sort(tpot_ms)[-1 - allowed]))


def _round_up(ms: float) -> float:
    """To two figures."""
    unit = 10.0 ** (math.floor(math.log10(ms)) - 1)
    return round(math.ceil(ms / unit) * unit, 6)
