"""A closed loop by arithmetic. The search starts from it, and a fit takes its slopes from it."""

import math

from harness.plan.costs.steady import MeanRequest
from harness.plan.pools import Groups, costs_of, generating, prefilling
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepWork

_ROUNDS = 5
_WAITED_STEPS = 1.5  # half of the step under way, and the one that is already scheduled


def closed_loop_figures(
    groups: Groups, request: MeanRequest, concurrency: int
) -> tuple[float, float, float]:
    """Tokens/s, TPOT and TTFT."""
    first, last = prefilling(groups), generating(groups)
    gain = last.engine.tokens_per_step
    num_steps, num_workers = request.decodes / gain, min(last.pool.count, concurrency)
    clients = concurrency / num_workers
    batch = min(clients, last.engine.max_batch_size)
    decode_ms = step_ms = _step_ms(last, request, 0, batch)
    ttft_ms = costs_of(first).ingress_ms(round(request.prompt)) + _WAITED_STEPS * decode_ms
    if len(groups) == 1:
        beside = 0 if last.engine.scheduling.prefill_first else batch - 1
        ttft_ms += _step_ms(last, request, 1, beside)
        # The others' prompts come at random, so some steps have several.
        arrivals = max(batch - 1, 1e-3) / num_steps
        share = 1 - math.exp(-arrivals)
        mixed_ms = _step_ms(last, request, arrivals / share, beside)
        step_ms += share * (mixed_ms - decode_ms * (beside > 0))
        rate = batch / (ttft_ms + num_steps * step_ms)
    else:
        ttft_ms += _step_ms(first, request, 1, 0)
        at_once = first.engine.max_num_tokens / request.prompt
        most_rate = first.pool.count / num_workers * at_once / _step_ms(first, request, at_once, 0)
        if last.pool.role is Role.AGGREGATED:  # it takes the prompts that prefill cannot
            most_rate = math.inf
        for _ in range(_ROUNDS):
            life_ms = num_steps * step_ms
            rate = min(
                clients / (ttft_ms + life_ms), most_rate, last.engine.max_batch_size / life_ms
            )
            step_ms = _step_ms(last, request, 0, max(rate * life_ms, 1), rate * step_ms)
    ttft_ms = max(ttft_ms, clients / rate - num_steps * step_ms)
    return 1000 * rate * num_workers * (request.decodes + 1), step_ms / gain, ttft_ms


def _step_ms(
    group: WorkerGroup, request: MeanRequest, prompts: float, batch: float, handed: float = 0.0
) -> float:
    amounts = (prompts * request.prompt, prompts * request.pairs, batch, batch * request.held)
    return costs_of(group).step_ms(StepWork(*amounts, prompts + handed))  # type: ignore[arg-type]
