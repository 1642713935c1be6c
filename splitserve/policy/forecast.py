"""The TTFT and TPOT that a backlog would give the average request. Pure.

The simulator compiles these functions as they stand, with records in place of the named tuples.
A forecast need only rise with the real latency, because a plan sets its limits on the forecast.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import step_time_ms, usual_rank_tokens

_HANDOFF_STEPS = 2.0  # that a hand-off waits, for blocks and then to join a step


class Backlog(NamedTuple):
    """What has been admitted, by every router. `queued` and `held` are as in `routing`."""

    num_prefill_workers: int
    num_decode_workers: int
    prefill_queued: int  # on the prefill worker that has the fewest
    decode_queued: int  # on the generating worker that has the fewest
    in_flight: int
    held_per_request: float  # on the generating workers
    # Measured step time over the step-cost table's.
    prefill_slowdown: float
    decode_slowdown: float


class Capacity(NamedTuple):
    """What one worker of a pool can hold."""

    max_batch_size: float
    max_num_tokens: float
    kv_tokens: float
    tokens_fed: float  # by each decode: its token and its drafts
    tokens_per_step: float
    takes_prompts: bool
    holds_first_token: bool


def capacity_of(group: WorkerGroup) -> Capacity:
    rank, num_ranks = group.rank_engine, group.pool.attention_dp
    return Capacity(
        max_batch_size=rank.max_batch_size * num_ranks,
        max_num_tokens=rank.max_num_tokens * num_ranks,
        kv_tokens=rank.num_blocks * rank.block_size * num_ranks,
        tokens_fed=1 + rank.num_drafts,
        tokens_per_step=rank.tokens_per_step,
        takes_prompts=group.pool.role is not Role.DECODE,
        holds_first_token=group.holds_first_token or rank.scheduling.resamples_first_token,
    )


def dense_table_ms(group: WorkerGroup) -> NDArray[np.float64]:
    """The cost curve at every number of tokens that a step can be fed."""
    assert group.costs is not None
    return group.costs.dense_ms_at(np.arange(capacity_of(group).max_num_tokens + 1))


def mean_step_ms(
    terms: Any,
    dense_ms: Any,
    fed: float,
    prefill: float,
    prompt: float,
    cached: float,
    batch: float,
    held: float,
) -> float:
    """A step of `batch` decodes that each hold `held` tokens, and `prefill` tokens of prompts.

    Each prompt has `prompt` tokens to compute, after `cached` tokens that they attend to.
    """
    dense = dense_ms[min(math.ceil(prefill + batch * fed), len(dense_ms) - 1)]
    share, pairs = min(prefill, 1.0), prefill * (cached + prompt / 2)
    on_rank = usual_rank_tokens(terms, share, prefill)
    step_ms: float = step_time_ms(
        terms, dense, share, prefill, pairs, batch, batch * held, prefill / prompt, on_rank
    )
    return step_ms


def _prompt_parts(traffic: Any) -> tuple[float, float]:
    """The mean prompt's tokens to compute, and its cached ones."""
    return max(traffic.prompt_tokens - traffic.cached_tokens, 1.0), traffic.cached_tokens


def prefill_pool_ttft_ms(
    capacity: Any, terms: Any, dense_ms: Any, backlog: Backlog, traffic: Any
) -> float:
    prompt, cached = _prompt_parts(traffic)
    budget = capacity.max_num_tokens
    num_full, rest = divmod(backlog.prefill_queued + prompt, budget)
    full_ms = mean_step_ms(terms, dense_ms, 1.0, budget, prompt, cached, 0.0, 0.0)
    last_ms = mean_step_ms(terms, dense_ms, 1.0, rest, prompt, cached, 0.0, 0.0)
    ttft_ms: float = (num_full * full_ms + last_ms) * backlog.prefill_slowdown
    return ttft_ms


def latencies_ms(
    capacity: Any, terms: Any, dense_ms: Any, backlog: Backlog, traffic: Any, remote_ttft_ms: float
) -> tuple[float, float]:
    """TTFT and TPOT, from the generating pool's state and the prefill pool's TTFT, if it has one.

    `traffic` has the means of an `admission.AdmissionState`.
    """
    (prompt, cached), answer = _prompt_parts(traffic), traffic.answer_tokens
    slowdown, fed = backlog.decode_slowdown, capacity.tokens_fed
    # Requests that are still in prefill will soon be here.
    wanted = max((backlog.in_flight + 1) / backlog.num_decode_workers, 1.0)
    held = traffic.prompt_tokens + answer / 2 + traffic.extra_held
    own_tokens = max(held - traffic.common_tokens, 1.0)
    places = max(min(capacity.max_batch_size, capacity.kv_tokens / own_tokens), 1.0)
    batch = min(wanted, places)
    step_ms = slowdown * mean_step_ms(terms, dense_ms, fed, 0.0, prompt, cached, batch, held)

    local_ttft_ms = math.inf
    if capacity.takes_prompts or not backlog.num_prefill_workers:
        room = max(capacity.max_num_tokens - batch * fed, 1.0)
        full_ms = slowdown * mean_step_ms(terms, dense_ms, fed, room, prompt, cached, batch, held)
        token_ms, num_tokens = (full_ms - step_ms) / room, backlog.decode_queued + prompt
        local_ttft_ms = (1 + num_tokens / room) * step_ms + num_tokens * token_ms
        prefill_share = traffic.local_tokens_per_ms / backlog.num_decode_workers * token_ms
        step_ms = min(step_ms / max(1 - prefill_share, 1e-9), full_ms)
    tpot_ms = step_ms / capacity.tokens_per_step

    # Answers that began together end together, so even a small surplus can wait long for a place.
    surplus = wanted / places - 1 if wanted > places else 0.0
    place_ms = max(surplus, math.sqrt(surplus)) * answer * tpot_ms
    ttft_ms = local_ttft_ms + place_ms
    if backlog.num_prefill_workers:
        handoff_ms = place_ms + _HANDOFF_STEPS * step_ms
        if capacity.holds_first_token:
            ttft_ms = min(ttft_ms, remote_ttft_ms + handoff_ms)
        else:
            ttft_ms = min(ttft_ms, remote_ttft_ms)
            tpot_ms += handoff_ms / answer
    return ttft_ms, tpot_ms if answer >= 2 else 0.0
