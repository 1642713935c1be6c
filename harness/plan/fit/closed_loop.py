"""A closed loop by arithmetic. A fit takes its slopes from this, and its errors from simulation."""

import math

from harness.plan.costs.steady import Shape, tokens_a_step
from splitserve.config.deployment import WorkerGroup
from splitserve.policy.step_costs import StepWork

_ROUNDS = 5
_WAITED_STEPS = 1.5  # half of the step under way, and the one that is already scheduled


def estimate(
    groups: tuple[WorkerGroup, ...], shape: Shape, concurrency: int
) -> tuple[float, float, float]:
    """Tokens/s, TPOT and TTFT."""
    first, last = groups[0], groups[-1]
    assert first.costs is not None
    gain = tokens_a_step(last.engine.num_drafts, last.engine.acceptance)
    num_steps, num_workers = shape.decodes / gain, min(last.pool.count, concurrency)
    clients = concurrency / num_workers
    batch = min(clients, last.engine.max_batch_size)
    decode_ms = step_ms = _step_ms(last, shape, 0, batch)
    ttft_ms = first.costs.ingress_ms(round(shape.prompt)) + _WAITED_STEPS * decode_ms
    if len(groups) == 1:
        beside = 0 if last.engine.scheduling.prefill_first else batch - 1
        ttft_ms += _step_ms(last, shape, 1, beside)
        # The others' prompts come at random, so some steps have several.
        arrivals = max(batch - 1, 1e-3) / num_steps
        share = 1 - math.exp(-arrivals)
        mixed_ms = _step_ms(last, shape, arrivals / share, beside)
        step_ms += share * (mixed_ms - decode_ms * (beside > 0))
        rate = batch / (ttft_ms + num_steps * step_ms)
    else:
        ttft_ms += _step_ms(first, shape, 1, 0)
        at_once = first.engine.max_num_tokens / shape.prompt
        most_rate = first.pool.count / num_workers * at_once / _step_ms(first, shape, at_once, 0)
        for _ in range(_ROUNDS):
            life_ms = num_steps * step_ms
            rate = min(
                clients / (ttft_ms + life_ms), most_rate, last.engine.max_batch_size / life_ms
            )
            step_ms = _step_ms(last, shape, 0, max(rate * life_ms, 1), rate * step_ms)
    ttft_ms = max(ttft_ms, clients / rate - num_steps * step_ms)
    return 1000 * rate * num_workers * (shape.decodes + 1), step_ms / gain, ttft_ms


def _step_ms(
    group: WorkerGroup, shape: Shape, prompts: float, batch: float, handed: float = 0.0
) -> float:
    assert group.costs is not None
    amounts = (prompts * shape.prompt, prompts * shape.pairs, batch, batch * shape.held)
    return group.costs.step_ms(StepWork(*amounts, prompts + handed))  # type: ignore[arg-type]
