"""Which worker computes a prompt, and which generates its answer. Pure.

Each choice starts from the worker with the least load, and leaves it only for one that has more
of the prompt cached. Load and savings are both in predicted time.
"""

import math
from typing import Any

from splitserve.policy import forecast
from splitserve.policy.books import GENERATING, NONE, PREFILL, Books
from splitserve.policy.room import has_room, short_answer_tokens

# A queued token delays every later prompt, where a held one only slows a step a little.
QUEUED_WEIGHT = 8
# Computing a prefix again delays the later prompts too, so it is worth this many times the wait.
RECOMPUTED_WEIGHT = 8
# An idle worker that has had no prompt in so many rounds of all workers is being passed over.
PASSED_OVER_ROUNDS = 8

# How soon a prompt must go: whatever the workers' load, when there is any room, or when there is
# room to spare. See `room.py`.
AT_ONCE, URGENT, PATIENT = range(3)


def route_prompt(books: Books, ticket: Any, now_ms: float, urgency: int) -> int:
    """The worker that is to compute the prompt, in either pool, or NONE while it should wait."""
    remote, local = NONE, NONE
    may_be_remote = books.pools[PREFILL].num_usable > 0 and not ticket.is_local
    may_be_local = not may_be_remote or books.rules[0].is_hybrid
    if may_be_remote:
        target = books.workers[idlest(books, GENERATING, now_ms)]
        if not may_generate(books, target, ticket, now_ms, False, urgency):
            return NONE
        remote = _idlest_free(books, PREFILL, ticket, now_ms, urgency)
    if may_be_local:
        local = _idlest_free(books, GENERATING, ticket, now_ms, urgency)
    free = remote if local == NONE else local
    if (
        local != NONE
        and may_be_remote
        and not _is_better_local(books, ticket, local, remote, now_ms)
    ):
        free = remote
    if free == NONE or _is_passed_over(books, books.workers[free], ticket, now_ms):
        return free

    # Some worker is free, so nothing is gained by holding back a prompt that another has cached.
    best, least, cached = free, 0.0, books.workers[free].cached
    for index in range(len(books.workers)):
        worker = books.workers[index]
        if worker.cached <= cached or not worker.is_usable:
            continue
        if may_be_remote if worker.pool == PREFILL else may_be_local:
            cost = _extra_cost_ms(books, worker, books.workers[free], ticket.prompt_tokens, now_ms)
            if cost < least and (
                worker.pool == PREFILL
                or may_generate(books, worker, ticket, now_ms, True, min(urgency, URGENT))
            ):
                best, least = index, cost
    return best


def route_handoff(books: Books, now_ms: float) -> int:
    """The worker that is to pull a prompt's KV, and then generate."""
    best = first = idlest(books, GENERATING, now_ms)
    held_ms, least = books.pools[GENERATING].token_ms / QUEUED_WEIGHT, math.inf
    cached = books.workers[first].cached - books.workers[first].on_host
    for index in range(len(books.workers)):
        worker = books.workers[index]
        on_device = worker.cached - worker.on_host  # the rest is pulled, and never loaded
        is_candidate = index == first or on_device > cached
        if is_candidate and worker.pool == GENERATING and worker.is_usable:
            cost = _load_ms(books, worker, now_ms) - on_device * held_ms
            if cost < least:
                best, least = index, cost
    return best


def _is_better_local(books: Books, ticket: Any, local: int, remote: int, now_ms: float) -> bool:
    """In a hybrid, the way wins that uses less of a bound.

    A lightly loaded worker therefore keeps its prompts. A busy one takes them only while no prefill
    worker is free, and it can answer them on time or at least sooner.
    """
    worker, rules = books.workers[local], books.rules[0]
    other = books.workers[remote if remote != NONE else idlest(books, PREFILL, now_ms)]
    local_ms = forecast.ttft_ms(books, ticket, worker, now_ms)
    remote_ms = forecast.ttft_ms(books, ticket, other, now_ms)
    if remote == NONE:
        return bool(local_ms < remote_ms)
    stall_ms = forecast.compute_ms(books, GENERATING, ticket.prompt_tokens, worker.cached)
    stall_ms += forecast.backlog_ms(worker, now_ms)
    tpot_ms = forecast.base_ms(books, worker) + stall_ms / short_answer_tokens(books)
    return bool(max(local_ms, tpot_ms / rules.tpot_ms * rules.ttft_ms) < remote_ms)


def _is_passed_over(books: Books, worker: Any, ticket: Any, now_ms: float) -> bool:
    """At a light load a system prompt would draw every request to the first worker that had it."""
    num_turns = books.state[0].turn - worker.last_turn
    return bool(
        num_turns > PASSED_OVER_ROUNDS * len(books.workers)
        and not (worker.cached or worker.num_prompts or worker.in_flight)
        and forecast.ttft_ms(books, ticket, worker, now_ms) < books.rules[0].ttft_ms
    )


def _extra_cost_ms(
    books: Books, worker: Any, free: Any, prompt_tokens: int, now_ms: float
) -> float:
    """Over that of the free worker. Tokens held count only between generating workers."""
    wait_ms = forecast.backlog_ms(worker, now_ms) - forecast.backlog_ms(free, now_ms)
    if worker.pool == free.pool:
        wait_ms = _load_ms(books, worker, now_ms) - _load_ms(books, free, now_ms)
    wait_ms += forecast.host_load_ms(books, worker) - forecast.host_load_ms(books, free)
    token_ms = books.pools[free.pool].token_ms + books.costs[free.pool].pair_ms * prompt_tokens / 2
    saved_ms: float = (worker.cached - free.cached) * token_ms * books.pools[free.pool].slowdown
    return wait_ms - RECOMPUTED_WEIGHT * saved_ms


def _idlest_free(books: Books, pool: int, ticket: Any, now_ms: float, urgency: int) -> int:
    """Of the workers that can start on the prompt now. That is usually the idlest of all."""
    first = idlest(books, pool, now_ms)
    if first == NONE or _is_free(books, books.workers[first], ticket, now_ms, urgency):
        return first
    best, least = NONE, math.inf
    for index in range(len(books.workers)):
        worker = books.workers[index]
        if worker.pool == pool and worker.is_usable and index != first:
            load_ms = _load_ms(books, worker, now_ms)
            if load_ms < least and _is_free(books, worker, ticket, now_ms, urgency):
                best, least = index, load_ms
    return best


def idlest(books: Books, pool: int, now_ms: float) -> int:
    """Equal ones take turns."""
    best, least, turn, token_ms = NONE, math.inf, 0, books.pools[pool].token_ms
    for index in range(len(books.workers)):
        worker = books.workers[index]
        if worker.pool == pool and worker.is_usable:
            load_ms = _load_at(worker, token_ms, now_ms)
            if load_ms <= least and (load_ms < least or worker.last_turn < turn):
                best, least, turn = index, load_ms, worker.last_turn
    return best


def _is_free(books: Books, worker: Any, ticket: Any, now_ms: float, urgency: int) -> bool:
    if urgency != AT_ONCE and not forecast.can_start(books, worker, now_ms):
        return False
    return bool(worker.pool == PREFILL) or may_generate(
        books, worker, ticket, now_ms, True, urgency
    )


def may_generate(
    books: Books, worker: Any, ticket: Any, now_ms: float, is_local: bool, urgency: int
) -> bool:
    if urgency == AT_ONCE:
        return True
    fits = has_room(books, worker, ticket.prompt_tokens, now_ms, is_local, urgency == URGENT)
    books.state[0].is_short_of_decode |= not fits
    return fits


def _load_ms(books: Books, worker: Any, now_ms: float) -> float:
    return _load_at(worker, books.pools[worker.pool].token_ms, now_ms)


def _load_at(worker: Any, token_ms: float, now_ms: float) -> float:
    """An overdue worker's prompts count whole until they are answered, so that it draws no more."""
    busy_ms = worker.due_ms - now_ms if now_ms < worker.due_ms else worker.queued_tokens * token_ms
    load_ms: float = busy_ms + forecast.held_tokens(worker) * token_ms / QUEUED_WEIGHT
    return load_ms
