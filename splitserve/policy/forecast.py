"""What the books predict of a prompt on a worker: when it could start, and when it would end. Pure.

Times come from the step costs, scaled by the slowdown that the driver measures.
"""

import math
from typing import Any

from splitserve.policy.books import GENERATING, PREFILL, Books
from splitserve.policy.step_costs import step_time_ms, usual_rank_tokens

# A prompt that a worker has can no longer be overtaken, so workers are given steps of at most this
# share of the TTFT bound, whatever their token budget. Shorter steps would waste more in overhead.
_STEP_SHARE = 1 / 8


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


def takes_prompts(books: Books, pool: int) -> bool:
    """Decode workers do only while no prefill worker is left."""
    rules = books.rules[0]
    stands_in = rules.decode_can_prefill and not books.pools[PREFILL].num_usable
    return bool(pool == PREFILL or rules.is_hybrid or stands_in)


def held_tokens(worker: Any) -> int:
    held: int = worker.prompt_tokens + worker.generated_tokens
    return held


def backlog_ms(worker: Any, now_ms: float) -> float:
    """Until it should have answered the prompts that it has."""
    backlog: float = max(worker.due_ms - now_ms, 0.0)
    return backlog


def base_ms(books: Books, worker: Any) -> float:
    """What each of this worker's steps takes besides its prompt tokens."""
    pool = books.pools[worker.pool]
    step_ms: float = pool.empty_step_ms
    if not pool.prefill_first:
        token_ms = pool.num_instances * books.costs[worker.pool].context_token_ms
        step_ms += (
            worker.in_flight * pool.tokens_fed * pool.token_ms + held_tokens(worker) * token_ms
        )
    slowdown: float = pool.slowdown
    return slowdown * step_ms


def token_budget(books: Books, worker: Any) -> float:
    """The most prompt tokens in one of its steps."""
    pool = books.pools[worker.pool]
    num_fed = 0.0 if pool.prefill_first else worker.in_flight * pool.tokens_fed
    budget: float = max(pool.max_num_tokens - num_fed, 1.0)
    return budget


def usual_chunk(books: Books, worker: Any) -> float:
    """The prompt tokens in one of its steps, while prompts are waiting for it."""
    pool = books.pools[worker.pool]
    num_tokens: float = _STEP_SHARE * books.rules[0].ttft_ms / (pool.slowdown * pool.token_ms)
    return max(min(token_budget(books, worker), num_tokens), 1.0)


def step_ms(books: Books, worker: Any, num_prompt_tokens: float) -> float:
    pool = books.pools[worker.pool]
    tokens_ms: float = pool.slowdown * num_prompt_tokens * pool.token_ms
    return base_ms(books, worker) + tokens_ms


def host_load_ms(books: Books, worker: Any) -> float:
    """It runs beside the steps, so it delays no other prompt."""
    load_ms: float = worker.on_host * books.costs[worker.pool].host_token_ms
    return load_ms


def compute_ms(books: Books, index: int, prompt_tokens: int, cached: int) -> float:
    """What the uncached part of a prompt adds to the steps of a worker of this pool."""
    pool, pair_ms = books.pools[index], books.costs[index].pair_ms
    token_ms = pool.token_ms + pool.num_instances * pair_ms * (prompt_tokens + cached) / 2
    total_ms: float = pool.slowdown * (prompt_tokens - cached) * token_ms
    return total_ms


def prompt_ms(books: Books, worker: Any, prompt_tokens: int) -> float:
    """How long the prompt keeps the next one waiting: its part of whole steps, decodes and all."""
    num_steps: float = (prompt_tokens - worker.cached) / usual_chunk(books, worker)
    tokens_ms = compute_ms(books, worker.pool, prompt_tokens, worker.cached)
    return tokens_ms + num_steps * base_ms(books, worker)


def first_token_ms(books: Books, worker: Any, prompt_tokens: int) -> float:
    """From the client to its first token, less any wait behind other prompts."""
    costs = books.costs[worker.pool]
    total_ms: float = costs.ingress_base_ms + prompt_tokens * costs.ingress_token_ms
    total_ms += prompt_ms(books, worker, prompt_tokens) + base_ms(books, worker)
    total_ms += host_load_ms(books, worker)
    if worker.pool == PREFILL and books.rules[0].holds_first_token:
        total_ms += handoff_ms(books, prompt_tokens, books.state[0].decode_step_ms)
    return total_ms


def ttft_ms(books: Books, ticket: Any, worker: Any, now_ms: float) -> float:
    """If it went to this worker now, and no later prompt shared its last step."""
    waited_ms: float = now_ms - ticket.arrived_ms + backlog_ms(worker, now_ms)
    return waited_ms + first_token_ms(books, worker, ticket.prompt_tokens)


def crowding_ms(books: Books, worker: Any) -> float:
    """What the prompts after one may add to its last step, if there are always some."""
    num_tokens = max(usual_chunk(books, worker), books.state[0].computed_tokens)
    tokens_ms = step_ms(books, worker, min(num_tokens, token_budget(books, worker)))
    return tokens_ms - base_ms(books, worker)


def handoff_ms(books: Books, prompt_tokens: int, decode_step_ms: float) -> float:
    """A hand-off waits for blocks, is pulled, and then waits to join a step."""
    costs, pool = books.costs[GENERATING], books.pools[GENERATING]
    transfer_ms: float = costs.transfer_base_ms + prompt_tokens * costs.transfer_token_ms
    num_steps: float = pool.steps_ahead + 0.5
    return transfer_ms + num_steps * decode_step_ms


def can_start(books: Books, worker: Any, now_ms: float) -> bool:
    """Whether a step that it is yet to schedule would be short of prompt tokens.

    A worker that is far behind its forecast gets no more until it answers.
    """
    if not worker.num_prompts:
        return True
    steps_ms = books.pools[worker.pool].steps_ahead * step_ms(
        books, worker, usual_chunk(books, worker)
    )
    # Where steps are short, a prompt's way to the worker and back may take longer than they do.
    lead_ms = max(steps_ms, _STEP_SHARE * books.rules[0].ttft_ms)
    return bool(backlog_ms(worker, now_ms) < lead_ms and now_ms < worker.overdue_ms + lead_ms)
