"""Which worker computes the turn of a session. Pure.

A turn adds little to a long context, so computing it away from the worker that has the context is
the work of many turns, and leaves a second copy to crowd the caches. A turn therefore stays where
its context is, in either tier, even while that worker is short of room and another is not.

In a hybrid, the worker that wrote the last answer has the most of the context, so it takes the next
turn, and no answer is computed twice. Prefill workers get the prompts that nobody has.
"""

import math
from typing import Any

from splitserve.policy import forecast
from splitserve.policy.books import GENERATING, NONE, PREFILL, Books
from splitserve.policy.routing import (
    AT_ONCE,
    QUEUED_WEIGHT,
    RECOMPUTED_WEIGHT,
    idlest,
    may_generate,
)


def place_turn(books: Books, ticket: Any, now_ms: float, urgency: int) -> int:
    """As `route_prompt`. It waits only while no worker at all could take it."""
    may_be_remote = books.pools[PREFILL].num_usable > 0 and not ticket.is_local
    may_be_local = not may_be_remote or books.rules[0].is_hybrid
    best, least, turn, can_start = NONE, math.inf, 0, urgency == AT_ONCE
    for index in range(len(books.workers)):
        worker = books.workers[index]
        if worker.is_usable and (may_be_remote if worker.pool == PREFILL else may_be_local):
            can_start = can_start or forecast.can_start(books, worker, now_ms)
            cost = _cost_ms(books, ticket, worker, now_ms)
            if cost < least or (cost == least and worker.last_turn < turn):
                best, least, turn = index, cost, worker.last_turn
    if not can_start:
        return NONE
    for index in (best, idlest(books, GENERATING, now_ms)):
        worker = books.workers[index]
        is_local = not may_be_remote or index == best
        if worker.pool == GENERATING and may_generate(
            books, worker, ticket, now_ms, is_local, urgency
        ):
            return best
    return NONE


def _cost_ms(books: Books, ticket: Any, worker: Any, now_ms: float) -> float:
    rules, prompt_tokens = books.rules[0], ticket.prompt_tokens
    # The head that all sessions share is computed once on each worker, so it draws none to any.
    cached = max(worker.cached, min(rules.shared_tokens, prompt_tokens))
    # At one price in both pools, or larger generating workers would take the long prompts too.
    cost_ms = RECOMPUTED_WEIGHT * forecast.compute_ms(books, PREFILL, prompt_tokens, cached)
    cost_ms += forecast.backlog_ms(worker, now_ms) + forecast.host_load_ms(books, worker)
    if worker.pool == GENERATING:  # its answers stall meanwhile, and slow this one
        cost_ms += forecast.compute_ms(books, GENERATING, prompt_tokens, cached)
        cost_ms += forecast.held_tokens(worker) * books.pools[GENERATING].token_ms / QUEUED_WEIGHT
    if forecast.ttft_ms(books, ticket, worker, now_ms) > rules.ttft_ms:
        cost_ms += rules.ttft_ms
    return cost_ms
