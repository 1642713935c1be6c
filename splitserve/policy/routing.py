"""Where a request goes. Pure, and shared by the router and the simulator.

`route_prompt` and `route_handoff` start from the worker with the least load, and leave it only for
one that has more of the prompt cached, or to set a late prompt aside. Load and savings are both in
predicted time. The simulator compiles them as they stand, so they use only numbers, indexing and
named tuples.

`turn` is any number that grows with each request. It spreads ties.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.policy.step_costs import StepCosts, StepWork

# A queued token delays every later prompt, where a held one only slows a step a little.
QUEUED_WEIGHT = 8
# A prompt's stall is judged by what it adds to the TPOT of an answer this short.
SHORT_ANSWER_TOKENS = 64
# Predictions are rough, so a prompt this near the TTFT bound counts as about to be late.
TTFT_MARGIN = 0.95
# Computing a prefix again delays the later prompts too, so it is worth this many times the wait.
RECOMPUTED_WEIGHT = 4
# A request waits for a cache only while it is predicted to use less than this share of each bound.
CACHE_MARGIN = 0.9
# A worker that has had no prompt in so many rounds of all workers is being passed over.
PASSED_OVER_ROUNDS = 8
# From this percentile on, too few requests may be late for it to pay to hold those back.
STRICT_PERCENTILE = 99.0
# A prompt that will be late anyway may wait behind a backlog of so many TTFT bounds.
LATE_BACKLOG_BOUNDS = 2
# With drafts and a tiny budget, a full step can be the shorter one. Tokens must still be load.
_LEAST_TOKEN_MS = 1e-6


class Pace(NamedTuple):
    """A pool's step time as a sum of straight lines, which is all that routing needs."""

    step_ms: float
    token_ms: float
    pair_ms: float  # of a prompt's token and one before it
    context_token_ms: float
    max_num_tokens: float


class Pools(NamedTuple):
    """What routing knows of a deployment. With no prefill pool, `prefill` repeats `decode`."""

    prefill: Pace
    decode: Pace
    is_hybrid: bool
    ttft_ms: float
    tpot_ms: float
    percentile: float = STRICT_PERCENTILE


class Workers(NamedTuple):
    """One entry a worker: first the `num_prefill` prefill workers, then those that generate."""

    num_prefill: int
    now_ms: float
    # Uncached tokens of the prompts that it was sent to compute and has not yet answered.
    queued: Sequence[int]
    due_ms: Sequence[float]  # as in `PromptQueue`
    last_turn: Sequence[int]  # of the last prompt that it was sent, or 0
    # The whole prompts, and the tokens generated so far, of the requests that it generates for.
    held: Sequence[int]
    in_flight: Sequence[int]
    # The first tokens of this request's prompt that it has, or will have from an earlier request.
    cached: Sequence[int]


@dataclass(slots=True)
class PromptQueue:
    """When a worker should have computed the prompts that it was sent. Each takes `prompt_ms`.

    Tokens alone would mislead: attention makes a long prompt dearer by the token, and the worker
    may be about to finish it.
    """

    work_ms: float = 0.0
    due_ms: float = 0.0

    def add(self, work_ms: float, now_ms: float) -> None:
        self.work_ms += work_ms
        self.due_ms = max(self.due_ms, now_ms) + work_ms

    def remove(self, work_ms: float, now_ms: float) -> None:
        self.work_ms -= work_ms
        self.due_ms = now_ms + self.work_ms


def pace_of(costs: StepCosts, max_num_tokens: int) -> Pace:
    """The line through an empty step and one that is full of prompt tokens."""
    empty_ms = costs.step_ms(StepWork(num_decodes=1))
    full_ms = costs.step_ms(StepWork(max_num_tokens, num_new_requests=1))
    return Pace(
        empty_ms,
        max((full_ms - empty_ms) / max_num_tokens, _LEAST_TOKEN_MS),
        float(costs.pair_ms),
        float(costs.context_token_ms),
        float(max_num_tokens),
    )


def route_prompt(pools: Pools, workers: Workers, prompt_tokens: int, turn: int) -> int:
    """The index of the worker that is to compute a prompt, in either pool.

    At a light load a system prompt would draw every request to the first worker that had it, and
    leave the other caches empty. So an idle worker that is being passed over gets it too.
    """
    first, end, cached = workers.num_prefill, len(workers.queued), workers.cached
    best = _best_of_both_pools(pools, workers, prompt_tokens, turn)
    if (
        pools.percentile < STRICT_PERCENTILE
        and _ttft_share(pools, workers, best, prompt_tokens) > 1
    ):
        return _out_of_the_way(pools, workers, best)
    if cached[best]:
        for index in range(first if first and not pools.is_hybrid else end):
            if (
                turn - workers.last_turn[index] > PASSED_OVER_ROUNDS * end
                and not (cached[index] or _load_ms(pools, workers, index))
                and _share(pools, workers, index, prompt_tokens) < CACHE_MARGIN
            ):
                return index
    return best


def route_handoff(pools: Pools, workers: Workers, turn: int) -> int:
    """The index of the worker that is to pull a prompt's KV, and then generate."""
    first, end, cached = workers.num_prefill, len(workers.queued), workers.cached
    best = idlest = _idlest(pools, workers, first, end, turn)
    held_ms = pools.decode.token_ms / QUEUED_WEIGHT
    least = _load_ms(pools, workers, best) - cached[best] * held_ms
    for index in range(first, end):
        if cached[index] > cached[idlest]:
            cost = _load_ms(pools, workers, index) - cached[index] * held_ms
            if cost < least:
                best, least = index, cost
    return best


def prompt_ms(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    """What the prompt adds to this worker's steps. It is whole, so that sums of it are exact."""
    return float(math.floor(_compute_ms(pools, workers, index, prompt_tokens)))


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


def _out_of_the_way(pools: Pools, workers: Workers, best: int) -> int:
    """For a prompt that is late even on `best`: the longest queue of that pool, within a limit.

    That keeps the short queues for prompts that can still be on time. It gives up no cache.
    """
    first, end, chosen = workers.num_prefill, len(workers.queued), best
    for index in range(0 if best < first else first, first if best < first else end):
        if workers.cached[index] >= workers.cached[best] and (
            _backlog_ms(pools, workers, chosen)
            < _backlog_ms(pools, workers, index)
            < LATE_BACKLOG_BOUNDS * pools.ttft_ms
        ):
            chosen = index
    return chosen


def _best_of_both_pools(pools: Pools, workers: Workers, prompt_tokens: int, turn: int) -> int:
    """In a hybrid, a generating worker takes a prompt if it has more of it and room to spare.

    Otherwise the way wins that uses less of a bound. A lightly loaded worker therefore keeps its
    prompts, and a busy one leaves them to the prefill pool until that pool nears the TTFT bound.
    """
    first, end = workers.num_prefill, len(workers.queued)
    best = _best_of(pools, workers, 0, first or end, prompt_tokens, turn)
    if not (first and pools.is_hybrid):
        return best
    local = _best_of(pools, workers, first, end, prompt_tokens, turn)
    ttft_share = _ttft_share(pools, workers, local, prompt_tokens)
    tpot_share = _tpot_share(pools, workers, local, _stall_ms(pools, workers, local, prompt_tokens))
    if workers.cached[local] > workers.cached[best] and max(ttft_share, tpot_share) < CACHE_MARGIN:
        return local
    remote_share = _ttft_share(pools, workers, best, prompt_tokens)
    return local if max(ttft_share, min(tpot_share, TTFT_MARGIN)) < remote_share else best


def _best_of(
    pools: Pools, workers: Workers, start: int, end: int, prompt_tokens: int, turn: int
) -> int:
    """Of one pool. A cache is not worth a wait that nears a bound, unless every wait does."""
    best = idlest = _idlest(pools, workers, start, end, turn)
    least = most_share = math.inf
    for index in range(start, end):
        if workers.cached[index] > workers.cached[idlest]:
            if least == math.inf:
                least = _cost_ms(pools, workers, idlest, prompt_tokens)
                most_share = max(CACHE_MARGIN, _share(pools, workers, idlest, prompt_tokens))
            cost = _cost_ms(pools, workers, index, prompt_tokens)
            if cost < least and _share(pools, workers, index, prompt_tokens) < most_share:
                best, least = index, cost
    return best


def _idlest(pools: Pools, workers: Workers, start: int, end: int, turn: int) -> int:
    best = start + turn % (end - start)
    least = _load_ms(pools, workers, best)
    for index in range(start, end):
        load = _load_ms(pools, workers, index)
        if load < least:
            best, least = index, load
    return best


def _cost_ms(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    own_ms = _compute_ms(pools, workers, index, prompt_tokens)
    return _load_ms(pools, workers, index) + RECOMPUTED_WEIGHT * own_ms


def _load_ms(pools: Pools, workers: Workers, index: int) -> float:
    held = workers.held[index] if index >= workers.num_prefill else 0
    return _backlog_ms(pools, workers, index) + held * pools.decode.token_ms / QUEUED_WEIGHT


def _backlog_ms(pools: Pools, workers: Workers, index: int) -> float:
    """Tokens count until they are answered, so that a worker that is late draws no more."""
    pace = pools.prefill if index < workers.num_prefill else pools.decode
    return max(workers.due_ms[index] - workers.now_ms, workers.queued[index] * pace.token_ms)


def _compute_ms(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    pace = pools.prefill if index < workers.num_prefill else pools.decode
    cached = workers.cached[index]
    return (prompt_tokens - cached) * (pace.token_ms + pace.pair_ms * (prompt_tokens + cached) / 2)


def _share(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    """Of the nearer bound. The stall from earlier prompts is the same wherever this one goes."""
    ttft_share = _ttft_share(pools, workers, index, prompt_tokens)
    if index < workers.num_prefill:
        return ttft_share
    own_ms = _compute_ms(pools, workers, index, prompt_tokens)
    return max(ttft_share, _tpot_share(pools, workers, index, own_ms))


def _ttft_share(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    step_ms, room = pools.prefill.step_ms, pools.prefill.max_num_tokens
    if index >= workers.num_prefill:
        step_ms = _decode_ms(pools.decode, workers, index)
        room = max(pools.decode.max_num_tokens - workers.in_flight[index], 1.0)
    num_steps = 1 + (workers.queued[index] + prompt_tokens - workers.cached[index]) / room
    return (num_steps * step_ms + _stall_ms(pools, workers, index, prompt_tokens)) / pools.ttft_ms


def _tpot_share(pools: Pools, workers: Workers, index: int, stall_ms: float) -> float:
    step_ms = _decode_ms(pools.decode, workers, index)
    return (step_ms + stall_ms / SHORT_ANSWER_TOKENS) / pools.tpot_ms


def _stall_ms(pools: Pools, workers: Workers, index: int, prompt_tokens: int) -> float:
    return _backlog_ms(pools, workers, index) + _compute_ms(pools, workers, index, prompt_tokens)


def _decode_ms(pace: Pace, workers: Workers, index: int) -> float:
    """A step with no prompt in it."""
    context_ms = workers.held[index] * pace.context_token_ms
    return pace.step_ms + workers.in_flight[index] * pace.token_ms + context_ms
