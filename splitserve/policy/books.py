"""The dispatcher's books: each request, each worker's load, and what is known of the pools. Pure.

The router keeps these as Python objects in lists. The simulator keeps them as records with the
same fields in arrays, and compiles the same functions. So those use only numbers, indexing and
attributes, and `NONE` where Python would use None.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splitserve.config.deployment import Bounds, PlannedLoad, WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.step_costs import StepCosts, StepWork

NONE = -1
PREFILL, GENERATING = range(2)  # the pools. Without a prefill pool, the first repeats the second.
# The two latencies must be weighed against something, even if the user set no bounds.
_USUAL_BOUNDS = Bounds(ttft_ms=2000, tpot_ms=200)
# For a model that has no plan, tokens to compute are all there is to go by.
_USUAL_COSTS = StepCosts(
    token_counts=(0, 1),
    dense_ms=(0.0, 0.1),
    pair_ms=0.0,
    context_token_ms=0.0,
    request_ms=0.0,
    transfer_base_ms=0.0,
    transfer_token_ms=0.0,
)
# With drafts and a tiny budget, a full step can be the shorter one. Tokens must still be load.
_LEAST_TOKEN_MS = 1e-6


@dataclass(slots=True)
class Ticket:
    """One request. Its driver fills in the first five fields."""

    prompt_tokens: int = 0
    tenant: int = 0
    priority: int = 0  # within its tenant, the highest goes first
    is_admitted: int = 0  # it may not be refused, as when its worker has failed
    is_local: int = 0  # it may not go to a prefill worker

    arrived_ms: float = 0.0
    least_ms: float = 0.0  # to its first token, from when a worker starts on it
    is_waiting: int = 0
    is_late: int = 0  # it can no longer meet the TTFT bound
    older: int = NONE  # in the queue
    newer: int = NONE
    prompt_worker: int = NONE  # until that has answered
    queued_tokens: int = 0
    work_ms: float = 0.0
    awaits_decode: int = 0
    decode_worker: int = NONE
    common_tokens: int = 0  # of its prompt, which take no KV of their own there


@dataclass(slots=True)
class WorkerLoad:
    """One worker. Its driver keeps the first two fields true, and then calls `count_workers`."""

    pool: int = GENERATING
    is_usable: int = 1
    # From `bookkeeping.note_cached`: the first tokens that it has of the prompt in question, and
    # how many of those it would first load from host memory.
    cached: int = 0
    on_host: int = 0

    # The prompts that it was sent and has not yet answered.
    num_prompts: int = 0
    queued_tokens: int = 0  # those that it had not cached
    work_ms: float = 0.0
    due_ms: float = 0.0  # when it should have answered them all
    overdue_ms: float = 0.0  # when it must have answered one
    last_turn: int = 0
    # Recent prompts, with the tokens and attention pairs that it computed for them. These sums
    # fade from `recent_at_ms` on.
    recent_prompts: float = 0.0
    recent_tokens: float = 0.0
    recent_pairs: float = 0.0
    recent_at_ms: float = 0.0
    # The requests that it generates for.
    in_flight: int = 0
    prompt_tokens: int = 0
    common_tokens: int = 0
    generated_tokens: int = 0


@dataclass(slots=True)
class TenantLoad:
    served_tokens: int = 0  # the prompts of its requests that workers have


@dataclass(slots=True)
class PoolFacts:
    """What one worker of a pool can hold, and its speed as a straight line.

    Where an engine's worker is `num_instances` entries in discovery, each is a worker here.
    """

    max_batch_size: float
    max_num_tokens: float
    kv_tokens: float
    state_tokens: float  # the KV that a request's state displaces
    hit_tokens: int  # a prefix hit ends at a multiple of this
    num_ranks: float  # of attention-dp
    num_instances: float
    tokens_fed: float  # by each decode: its token and its drafts
    tokens_per_step: float
    steps_ahead: float  # that it has scheduled at any time
    prefill_first: int
    empty_step_ms: float
    token_ms: float
    slowdown: float = 1.0  # of its recent steps, as its driver measures it
    num_usable: int = 0


@dataclass(slots=True)
class Rules:
    ttft_ms: float
    tpot_ms: float
    late_share: float  # of requests, which the percentile allows
    has_bounds: int  # and step costs to hold them by. Otherwise the bounds only weigh routes.
    is_hybrid: int
    decode_can_prefill: int
    holds_first_token: int
    concurrency: float  # so many requests never wait, since their clients wait for them
    max_queued: float  # for each generating worker
    may_refuse: int
    has_sessions: int
    shared_tokens: int  # the head that their prompts have in common


@dataclass(slots=True)
class State:
    answer_tokens: float  # the mean of recent answers
    answer_square: float  # and of their squares
    num_answers: int = 0
    oldest: int = NONE  # in the queue
    newest: int = NONE
    after_late: int = NONE  # all that are older are late, so a long backlog is not read again
    num_waiting: int = 0
    is_mixed: int = 0  # the queue has several tenants or priorities
    num_served: int = 0  # that have left the queue, and have not ended
    num_awaiting_decode: int = 0
    awaiting_tokens: int = 0  # of their prompts
    turn: int = 0
    wake_ms: float = math.inf  # when the driver must next ask for decisions
    # Counts over about the last cap's time, fading from `counted_at_ms` on.
    recently_served: float = 0.0
    recently_forced: float = 0.0
    counted_at_ms: float = 0.0
    longest_ms: float = 0.0  # the `least_ms` of a long recent prompt
    computed_tokens: float = 0.0  # the mean of recent prompts, less what was cached
    decode_step_ms: float = 0.0  # the last forecast
    overload: float = 0.0  # above 0 in an overload
    has_overloaded: int = 0  # ever, or it would have if it might refuse
    is_short_of_decode: int = 0  # why the last request was held


class Books(NamedTuple):
    """`state` and `rules` have one entry each. `pools`, `costs` and `dense_ms` have two."""

    state: Any
    rules: Any
    pools: Any
    costs: Any
    dense_ms: Any  # each pool's cost curve, at every number of tokens that a step can be fed
    workers: Any
    tickets: Any
    tenants: Any


def open_books(
    groups: tuple[WorkerGroup, ...],
    bounds: Bounds | None,
    *,
    concurrency: float = 0,
    max_queued: float = math.inf,
    may_refuse: bool = True,
    decode_can_prefill: bool = True,
    num_instances: tuple[int, int] = (1, 1),
) -> Books:
    """With no workers, tickets or tenants yet."""
    first, last = groups[0], groups[-1]
    costs = [first.costs or _USUAL_COSTS, last.costs or _USUAL_COSTS]
    pools = [*map(pool_facts, (first, last), costs, num_instances)]
    most_fed = max(pool.max_num_tokens * pool.num_instances for pool in pools)
    weighed, planned = bounds or _USUAL_BOUNDS, last.admission or PlannedLoad()
    rules = Rules(
        ttft_ms=weighed.ttft_ms,
        tpot_ms=weighed.tpot_ms,
        late_share=1 - weighed.percentile / 100,
        has_bounds=bool(bounds and first.costs and last.costs),
        is_hybrid=len(groups) > 1 and last.pool.role is Role.AGGREGATED,
        decode_can_prefill=decode_can_prefill or last.pool.role is Role.AGGREGATED,
        holds_first_token=last.holds_first_token or last.engine.scheduling.resamples_first_token,
        concurrency=concurrency,
        max_queued=max_queued,
        may_refuse=may_refuse,
        has_sessions=planned.sessions > 0,
        shared_tokens=planned.shared_tokens,
    )
    answer = planned.answer_tokens
    dense_ms = [each.dense_ms_at(np.arange(round(most_fed) + 1)) for each in costs]
    return Books([State(answer, answer**2)], [rules], pools, costs, dense_ms, [], [], [])


def count_workers(books: Books) -> None:
    books.pools[PREFILL].num_usable = books.pools[GENERATING].num_usable = 0
    for worker in books.workers:
        books.pools[worker.pool].num_usable += worker.is_usable


def pool_facts(group: WorkerGroup, costs: StepCosts, num_instances: int) -> PoolFacts:
    rank, num_ranks = group.rank_engine, group.pool.attention_dp / num_instances
    whole_budget = rank.max_num_tokens * group.pool.attention_dp
    empty_ms = costs.step_ms(StepWork(num_decodes=1))
    full_ms = costs.step_ms(StepWork(whole_budget, num_new_requests=1, num_rank_prefill_tokens=0))
    return PoolFacts(
        max_batch_size=math.inf if rank.engine_chooses_limits else rank.max_batch_size * num_ranks,
        max_num_tokens=rank.max_num_tokens * num_ranks,
        kv_tokens=rank.num_blocks * rank.block_size * num_ranks if group.costs else math.inf,
        state_tokens=rank.state_blocks * rank.block_size,
        hit_tokens=rank.state_interval or 1,
        num_ranks=num_ranks,
        num_instances=num_instances,
        tokens_fed=1 + rank.num_drafts,
        tokens_per_step=rank.tokens_per_step,
        steps_ahead=1 + rank.scheduling.overlaps_steps,
        prefill_first=rank.scheduling.prefill_first,
        empty_step_ms=empty_ms,
        token_ms=max((full_ms - empty_ms) / whole_budget * num_instances, _LEAST_TOKEN_MS),
    )
