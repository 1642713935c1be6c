"""When no layout meets the bounds: the nearest bounds that one does meet."""

import math

from msgspec import structs

from harness.plan.costs.calibration import Correction
from harness.plan.costs.token_budget import idle_prefill_ms
from harness.plan.loads.rate import Rate
from harness.plan.pools import costs_of, generating, prefilling, with_costs
from harness.plan.progress import in_parallel
from harness.plan.search.candidates import Candidates, complexity
from harness.plan.search.trials import Trials
from splitserve.config.deployment import Bounds
from splitserve.config.layout import Layout
from splitserve.policy.step_costs import StepWork

_MOST_STEPS = 8
_NUM_TRIED = 2  # of each kind


def nearest_bounds(
    trials: Trials, candidates: Candidates, edge: Correction | None = None
) -> list[str]:
    """Nearest is by the product of the two bounds' factors. The advice has been simulated.

    With an `edge`, the bounds hold with step costs at that edge of the planner's error.
    """
    asked = trials.load.bounds
    if not trials.load.yields_to_bounds:
        return []

    def idle_distance(layout: Layout) -> tuple[float, ...]:
        return _distance(asked, _idle_latencies(trials, layout)), -layout.decode.tp

    quickest = [
        layout
        for rivals in candidates.rivals()
        for layout in sorted(rivals.one_of_each_family(), key=idle_distance)[:_NUM_TRIED]
    ]
    found = in_parallel(lambda layout: _loosened(trials, layout, edge, short=True), quickest)
    options = [(each, layout) for each, layout in zip(found, quickest, strict=True) if each]
    options.sort(key=lambda pair: (_distance(asked, pair[0].load.bounds), complexity(pair[1])))
    for rough, layout in options:
        loose = _loosened(rough, layout, edge, short=False)
        if loose and loose.screen(layout).valid and (bounds := loose.load.bounds) != asked:
            flags = [f"--ttft-ms {bounds.ttft_ms:g}"] * (bounds.ttft_ms > asked.ttft_ms)
            flags += [f"--tpot-ms {bounds.tpot_ms:g}"] * (bounds.tpot_ms > asked.tpot_ms)
            load = f"{loose.score(layout):,.0f} tokens/s"
            if count := loose.screen(layout).sessions:
                load = f"{count:,} session{'s' * (count > 1)}"
            works = f"The nearest that works is {' '.join(flags)}"
            return [f"{works}, where {layout} serves about {load}."]
    return []


def _distance(asked: Bounds, other: Bounds) -> float:
    return max(other.ttft_ms / asked.ttft_ms, 1) * max(other.tpot_ms / asked.tpot_ms, 1)


def _idle_latencies(trials: Trials, layout: Layout) -> Bounds:
    """Of one long request alone, whatever the settings."""
    groups, request = trials.chooser.groups(layout), trials.load.request
    first, last = prefilling(groups), generating(groups)
    budget = trials.question.machine(first.pool).most_limits.max_num_tokens
    step_ms = costs_of(last).step_ms(StepWork(num_decodes=1, num_context_tokens=int(request.held)))
    return Bounds(
        idle_prefill_ms(costs_of(first), trials.load.reuse.request(groups).long_prompt, budget),
        step_ms / last.engine.tokens_per_step * bool(request.decodes),
    )


def _loosened(
    trials: Trials, layout: Layout, edge: Correction | None, *, short: bool
) -> Trials | None:
    """Loosen the bound that is missed by more, until a nearly idle run passes.

    One at a time, because settings follow the bounds: those chosen for an impossible TPOT are bad
    for a TTFT that could be met.
    """
    for _ in range(_MOST_STEPS):
        load, bounds = trials.load, trials.load.bounds
        assert isinstance(load, Rate)
        groups = with_costs(trials.chooser.groups(layout), (edge or Correction()).apply)
        run = load.run(groups, load.light_qps(groups), short=short)
        if run.valid:
            return trials
        needed, idle = load.passing_bounds(run), _idle_latencies(trials, layout)
        if idle.tpot_ms > bounds.tpot_ms:
            bounds = structs.replace(bounds, tpot_ms=_round_up(idle.tpot_ms))
        elif needed.tpot_ms / bounds.tpot_ms > needed.ttft_ms / bounds.ttft_ms:
            bounds = structs.replace(bounds, tpot_ms=_round_up(needed.tpot_ms))
        else:
            bounds = structs.replace(bounds, ttft_ms=_round_up(needed.ttft_ms))
        trials = Trials(trials.question.with_load(bounds=bounds))
    return None


def _round_up(ms: float) -> float:
    """To two figures."""
    unit = 10.0 ** (math.floor(math.log10(ms)) - 1)
    return round(math.ceil(ms / unit) * unit, 6)
