"""A first choice of the token budget and the batch size, from steady-state arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from harness.plan.costs.layers.layer import TILE_ROWS
from harness.plan.costs.steady import MeanRequest, average_step_ms, steady_state
from harness.plan.pools import costs_of
from splitserve.config.deployment import Bounds, WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepCosts, StepWork

# Of one attention-dp rank. GPU kernels work in tiles of 128 or 256 rows, which the larger fill.
BUDGETS = (
    *(4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536),
    *(1792, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 12288, 16384),
)
_NEAR_BEST = 0.99


class BatchLimits(NamedTuple):
    """The most that one step of a whole worker may hold."""

    max_num_tokens: int
    max_batch_size: int


def without_transfer(costs: StepCosts) -> StepCosts:
    """What workers of one shape share, whichever layout they are in."""
    return structs.replace(costs, transfer_base_ms=0.0, transfer_token_ms=0.0)


def idle_prefill_ms(costs: StepCosts, prompt: float, budget: int) -> float:
    """The time to prefill one prompt on an idle worker."""
    num_full, rest = divmod(math.ceil(prompt), budget)
    chunks_ms = num_full * costs.step_ms(StepWork(budget)) + prompt**2 / 2 * costs.pair_ms
    return chunks_ms + bool(rest) * costs.step_ms(StepWork(rest))


def best_limits(
    options: Sequence[WorkerGroup],
    request: MeanRequest,
    fitting_batch: Callable[[WorkerGroup], int],
    bounds: Bounds | None,
) -> BatchLimits:
    """`options` differ in their budget, which ascends. Offline has no `bounds`."""
    group = _best_budget(options, request, bounds)
    batch, tile = fitting_batch(group), TILE_ROWS * group.pool.attention_dp
    if group.pool.role is Role.DECODE and batch > tile and request.decodes:
        # A full decode batch that is just past a tile pays for the whole of the next.
        gain, sizes = group.engine.tokens_per_step, np.array([batch, batch - batch % tile])
        generations = sizes * gain / request.decodes
        step_ms = average_step_ms(costs_of(group), request, 0 * sizes, generations, gain)
        batch = int(sizes[(sizes / step_ms).argmax()])
    return BatchLimits(group.engine.max_num_tokens, batch)


def _best_budget(
    options: Sequence[WorkerGroup], request: MeanRequest, bounds: Bounds | None
) -> WorkerGroup:
    """The smallest budget that is nearly the fastest, among those that best keep the bounds."""
    scores = [_score(option, request, bounds or Bounds(math.inf, math.inf)) for option in options]
    least = min(lateness for lateness, _ in scores)
    fastest = max(qps for lateness, qps in scores if lateness == least)
    index = next(
        index
        for index, (lateness, qps) in enumerate(scores)
        if lateness == least and qps >= _NEAR_BEST * fastest
    )
    # Steps vary around the average one, so the budget needs room above it where that is free.
    # In Offline they are all full.
    for _ in range(2 if bounds else 0):
        if index + 1 < len(options) and scores[index + 1][0] == least:
            index += 1
    return options[index]


def _score(
    option: WorkerGroup, request: MeanRequest, bounds: Bounds
) -> tuple[tuple[float, float], float]:
    """How far the bounds are missed, on an idle worker and on a full one; and a worker's rate."""
    assert option.costs is not None
    engine, role = option.engine, option.pool.role
    tpot_ms = math.inf if role is Role.PREFILL else bounds.tpot_ms
    steady = steady_state(option, request, tpot_ms)
    if role is Role.DECODE:
        return (0.0, 0.0), steady.qps
    budget, gain = engine.max_num_tokens, engine.tokens_per_step
    room = max(budget - steady.batch * (1 + engine.num_drafts), min(engine.block_size, budget))
    prefills, generations = room / request.prompt, steady.batch * gain / max(request.decodes, 1)
    full_ms = float(
        average_step_ms(option.costs, request, np.array(prefills), np.array(generations), gain)
    )
    # A long prompt waits for the step under way, and for about one other prompt. It gets only its
    # own rank's share of the room.
    ranks = option.pool.attention_dp
    ttft_ms = (1.5 + (request.long_prompt * ranks + request.prompt) / room) * full_ms
    excess = max(ttft_ms / bounds.ttft_ms, full_ms / gain / tpot_ms, 1.0) - 1
    # A budget that is late even on an idle worker has no valid rate at all.
    idle_ms = idle_prefill_ms(option.costs, request.long_prompt, budget // ranks)
    return (round(math.log(max(idle_ms / bounds.ttft_ms, 1.0)), 2), round(excess, 1)), steady.qps
