"""Where a request goes. Pure, and shared by the router and the simulator.

`route_prompt` and `route_handoff` start from the choice that load alone would make, and leave it
only for a worker that has more of the prompt cached. The simulator compiles them as they stand, so
they use only numbers, indexing and named tuples.

`turn` is any number that grows with each request. It spreads ties.
"""

from collections.abc import Sequence
from typing import NamedTuple

from splitserve.policy.step_costs import StepCosts, StepWork

# A queued token delays every later prompt, where a held one only slows a step a little.
QUEUED_WEIGHT = 8
# A prompt's stall is judged by what it adds to the TPOT of an answer this short.
SHORT_ANSWER_TOKENS = 64
# Predictions are rough, so a prompt this near the TTFT bound counts as about to be late.
TTFT_MARGIN = 0.95
# A token that is computed again delays every later prompt too, so it counts as this many queued.
RECOMPUTED_WEIGHT = 8
# A request waits for a cache only while it is predicted to use less than this share of each bound.
CACHE_MARGIN = 0.8


class Pace(NamedTuple):
    """A pool's step time as a straight line, which is all that routing needs."""

    step_ms: float
    token_ms: float
    context_token_ms: float
    max_num_tokens: float
    transfer_token_ms: float


class Pools(NamedTuple):
    """What routing knows of a deployment. With no prefill pool, `prefill` repeats `decode`."""

    prefill: Pace
    decode: Pace
    is_hybrid: bool
    ttft_ms: float
    tpot_ms: float


class Workers(NamedTuple):
    """One entry a worker: first the `num_prefill` prefill workers, then those that generate."""

    num_prefill: int
    # Uncached tokens of the prompts that it was sent to compute and has not yet answered.
    queued: Sequence[int]
    # The whole prompts, and the tokens generated so far, of the requests that it generates for.
    held: Sequence[int]
    in_flight: Sequence[int]
    # The first tokens of this request's prompt that it has, or will have from an earlier request.
    cached: Sequence[int]


def pace_of(costs: StepCosts, max_num_tokens: int, num_ranks: int = 1) -> Pace:
    """The line through an empty step and one that is full of prompt tokens."""
    empty_ms = costs.step_ms(StepWork(num_decodes=1))
    pairs = max_num_tokens**2 / 2 / num_ranks
    full_ms = costs.step_ms(StepWork(max_num_tokens, pairs, num_new_requests=1))
    token_ms = (full_ms - empty_ms) / max_num_tokens
    return Pace(
        empty_ms,
        token_ms,
        float(costs.context_token_ms),
        float(max_num_tokens),
        float(costs.transfer_token_ms),
    )


def route_prompt(pools: Pools, workers: Workers, prompt_tokens: int, turn: int) -> int:
    """The index of the worker that is to compute a prompt, in either pool."""
    if not workers.num_prefill:
        return _best_aggregated(pools, workers, prompt_tokens, turn)
    remote = _best_prefill(pools, workers, prompt_tokens, turn)
    if not pools.is_hybrid:
        return remote
    local = _best_aggregated(pools, workers, prompt_tokens, turn)
    queued, cached = workers.queued, workers.cached
    is_better_cached = cached[local] > cached[remote]
    if is_better_cached and _local_share(pools, workers, local, prompt_tokens) < CACHE_MARGIN:
        return local
    is_local = prefills_locally(
        prompt_tokens,
        queued[remote] - cached[remote],
        queued[local] - cached[local],
        workers.held[local],
        workers.in_flight[local],
        pools.prefill,
        pools.decode,
        pools.ttft_ms,
        pools.tpot_ms,
    )
    return local if is_local else remote


def route_handoff(pools: Pools, workers: Workers, turn: int) -> int:
    """The index of the worker that is to pull a prompt's KV, and then generate."""
    first, held, queued, cached = workers.num_prefill, workers.held, workers.queued, workers.cached
    best = first + choose_decode(held[first:], queued[first:], turn)
    least_cached = cached[best]
    least = held[best] + QUEUED_WEIGHT * queued[best] - cached[best]
    for index in range(first, len(held)):
        load = held[index] + QUEUED_WEIGHT * queued[index] - cached[index]
        if cached[index] > least_cached and load < least:
            best, least = index, load
    return best


def expected_hits(pools: Pools, workers: Workers) -> tuple[int, int]:
    """For admission: the tokens that need no computing, and those that need no room on decode."""
    first, cached = workers.num_prefill, workers.cached
    most, common = 0, cached[first]
    for index in range(len(cached)):
        if index < first or pools.is_hybrid or not first:
            most = max(most, cached[index])
        if index >= first:
            common = min(common, cached[index])
    return most, common


def _best_prefill(pools: Pools, workers: Workers, prompt_tokens: int, turn: int) -> int:
    queued, cached = workers.queued, workers.cached
    best = idlest = choose_prefill(queued[: workers.num_prefill], turn)
    least = queued[best] - RECOMPUTED_WEIGHT * cached[best]
    for index in range(workers.num_prefill):
        cost = queued[index] - RECOMPUTED_WEIGHT * cached[index]
        if cached[index] > cached[idlest] and cost < least:
            num_tokens = queued[index] + prompt_tokens - cached[index]
            is_sooner = num_tokens <= queued[idlest] + prompt_tokens - cached[idlest]
            if is_sooner or _remote_ms(pools.prefill, num_tokens) < CACHE_MARGIN * pools.ttft_ms:
                best, least = index, cost
    return best


def _best_aggregated(pools: Pools, workers: Workers, prompt_tokens: int, turn: int) -> int:
    first, held, queued, cached = workers.num_prefill, workers.held, workers.queued, workers.cached
    best = idlest = first + choose_decode(held[first:], queued[first:], turn)
    least = held[best] + QUEUED_WEIGHT * (queued[best] - RECOMPUTED_WEIGHT * cached[best])
    for index in range(first, len(held)):
        cost = held[index] + QUEUED_WEIGHT * (queued[index] - RECOMPUTED_WEIGHT * cached[index])
        if cached[index] > cached[idlest] and cost < least:
            share = _local_share(pools, workers, index, prompt_tokens)
            if share < max(CACHE_MARGIN, _local_share(pools, workers, idlest, prompt_tokens)):
                best, least = index, cost
    return best


def _local_share(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    """The largest share of a bound that a generating worker would use, computing this prompt."""
    num_tokens = workers.queued[index] + prompt_tokens - workers.cached[index]
    held, in_flight = workers.held[index], workers.in_flight[index]
    ttft_ms, tpot_ms = _local_ms(pools.decode, num_tokens, held, in_flight)
    return max(ttft_ms / pools.ttft_ms, tpot_ms / pools.tpot_ms)


def _remote_ms(pace: Pace, num_tokens: int) -> float:
    """Until a prefill worker has computed so many tokens."""
    return (1 + num_tokens / pace.max_num_tokens) * pace.step_ms + num_tokens * pace.token_ms


def _local_ms(pace: Pace, num_tokens: int, held: int, in_flight: int) -> tuple[float, float]:
    """TTFT and TPOT on a worker that computes so many prompt tokens while it generates."""
    decode_ms = pace.step_ms + in_flight * pace.token_ms + held * pace.context_token_ms
    stall_ms = num_tokens * pace.token_ms
    num_steps = 1 + num_tokens / max(pace.max_num_tokens - in_flight, 1.0)
    return num_steps * decode_ms + stall_ms, decode_ms + stall_ms / SHORT_ANSWER_TOKENS


def choose_prefill(queued: Sequence[int], turn: int) -> int:
    """The index of the prefill worker with the fewest queued tokens."""
    best = turn % len(queued)
    for index in range(len(queued)):
        if queued[index] < queued[best]:
            best = index
    return best


def choose_decode(held: Sequence[int], queued: Sequence[int], turn: int) -> int:
    """The index of the decode or aggregated worker with the least load."""
    best = turn % len(held)
    least = held[best] + QUEUED_WEIGHT * queued[best]
    for index in range(len(held)):
        load = held[index] + QUEUED_WEIGHT * queued[index]
        if load < least:
            best, least = index, load
    return best


def prefills_locally(
    prompt_tokens: int,
    remote_queued: int,
    local_queued: int,
    local_held: int,
    local_in_flight: int,
    remote: Pace,
    local: Pace,
    ttft_ms: float,
    tpot_ms: float,
) -> bool:
    """Whether a hybrid's aggregated worker should prefill this prompt itself.

    Each way is scored by the largest share of a bound that it is predicted to use. A lightly
    loaded worker therefore keeps its prompts, and a busy one leaves them to the prefill pool until
    that pool's queue nears the TTFT bound.
    """
    remote_ttft = _remote_ms(remote, remote_queued + prompt_tokens) / ttft_ms
    local_ms = _local_ms(local, local_queued + prompt_tokens, local_held, local_in_flight)
    return max(local_ms[0] / ttft_ms, min(local_ms[1] / tpot_ms, TTFT_MARGIN)) < remote_ttft
