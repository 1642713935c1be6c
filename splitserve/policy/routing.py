"""Where a request goes. Pure, and shared by the router and the simulator.

The simulator compiles `choose_prefill`, `choose_decode` and `prefills_locally` as they stand, so
they use only numbers, indexing and named tuples.

Two counts describe a worker's load, both in tokens:

- queued: the prompts that it was sent to prefill and has not yet answered;
- held: the prompts, and the tokens generated so far, of the requests that it is to generate for.

`turn` is any number that grows with each choice. It spreads ties.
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


class Pace(NamedTuple):
    """A pool's step time as a straight line, which is all that routing needs."""

    step_ms: float
    token_ms: float
    context_token_ms: float
    max_num_tokens: float


def pace_of(costs: StepCosts, max_num_tokens: int, num_ranks: int = 1) -> Pace:
    """The line through an empty step and one that is full of prompt tokens."""
    empty_ms = costs.step_ms(StepWork(num_decodes=1))
    pairs = max_num_tokens**2 / 2 / num_ranks
    full_ms = costs.step_ms(StepWork(max_num_tokens, pairs, num_new_requests=1))
    token_ms = (full_ms - empty_ms) / max_num_tokens
    return Pace(empty_ms, token_ms, float(costs.context_token_ms), float(max_num_tokens))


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
    remote_tokens = remote_queued + prompt_tokens
    remote_steps = 1 + remote_tokens / remote.max_num_tokens
    remote_ttft = (remote_steps * remote.step_ms + remote_tokens * remote.token_ms) / ttft_ms

    decode_ms = (
        local.step_ms + local_in_flight * local.token_ms + local_held * local.context_token_ms
    )
    stall_ms = (local_queued + prompt_tokens) * local.token_ms
    room = max(local.max_num_tokens - local_in_flight, 1.0)
    local_steps = 1 + (local_queued + prompt_tokens) / room
    local_ttft = (local_steps * decode_ms + stall_ms) / ttft_ms
    local_tpot = (decode_ms + stall_ms / SHORT_ANSWER_TOKENS) / tpot_ms

    return max(local_ttft, min(local_tpot, TTFT_MARGIN)) < remote_ttft
