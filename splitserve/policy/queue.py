"""The requests that wait for a worker, as a list in the order of their arrival. Pure.

All have the same TTFT bound, so that is also the order of their deadlines.
"""

import math
from typing import Any

from splitserve.policy import forecast
from splitserve.policy.books import GENERATING, NONE, PREFILL, Books


def append(books: Books, slot: int) -> None:
    state, ticket = books.state[0], books.tickets[slot]
    if state.newest == NONE:
        state.oldest, state.is_mixed = slot, 0
    else:
        newest = books.tickets[state.newest]
        newest.newer = slot
        state.is_mixed |= newest.tenant != ticket.tenant or newest.priority != ticket.priority
    ticket.older, ticket.newer, ticket.is_waiting = state.newest, NONE, 1
    state.newest = slot
    if state.after_late == NONE:
        state.after_late = slot
    state.num_waiting += 1


def remove(books: Books, slot: int) -> None:
    state, ticket = books.state[0], books.tickets[slot]
    if ticket.older == NONE:
        state.oldest = ticket.newer
    else:
        books.tickets[ticket.older].newer = ticket.newer
    if ticket.newer == NONE:
        state.newest = ticket.older
    else:
        books.tickets[ticket.newer].older = ticket.older
    if state.after_late == slot:
        state.after_late = ticket.newer
    ticket.is_waiting = 0
    state.num_waiting -= 1


def first(books: Books, now_ms: float, takes_late: bool) -> int:
    """The one to serve next. With `takes_late`, any that is found to be late comes before it."""
    state, tickets, start_ms = books.state[0], books.tickets, soonest_start_ms(books, now_ms)
    best: int = state.oldest
    slot: int = best if takes_late or state.is_mixed else state.after_late
    while slot != NONE:
        ticket = tickets[slot]
        ticket.is_late |= not ticket.is_admitted and slack_ms(books, ticket, start_ms) < 0
        if ticket.is_late and takes_late:
            return slot
        if _overtakes(books, ticket, tickets[best]):
            best = slot
        if not (ticket.is_late or state.is_mixed):
            break
        if ticket.is_late and slot == state.after_late:
            state.after_late = ticket.newer
        slot = ticket.newer
    return best


def num_ahead(books: Books, ticket: Any) -> int:
    """Of a request that would join the queue now."""
    slot, count = books.state[0].oldest, 0
    while slot != NONE:
        count += not _overtakes(books, ticket, books.tickets[slot])
        slot = books.tickets[slot].newer
    return count


def soonest_start_ms(books: Books, now_ms: float) -> float:
    """When any worker will have answered the prompts that it has."""
    start_ms, all_take_prompts = math.inf, forecast.takes_prompts(books, GENERATING)
    for worker in books.workers:
        if worker.is_usable and (all_take_prompts or worker.pool == PREFILL):
            if worker.due_ms <= now_ms:
                return now_ms
            start_ms = min(start_ms, worker.due_ms)
    return start_ms


def slack_ms(books: Books, ticket: Any, start_ms: float) -> float:
    """How much later than `start_ms` a worker could start on it, for it to be on time at best."""
    rules = books.rules[0]
    slack: float = ticket.arrived_ms + rules.ttft_ms - ticket.least_ms - start_ms
    return slack if rules.has_bounds else math.inf


def _overtakes(books: Books, ticket: Any, earlier: Any) -> bool:
    """The tenant that is using the least goes first, so no priority can starve another tenant."""
    if ticket.is_late != earlier.is_late:
        return bool(earlier.is_late)
    if ticket.tenant != earlier.tenant:
        tenants = books.tenants
        return bool(tenants[ticket.tenant].served_tokens < tenants[earlier.tenant].served_tokens)
    return bool(ticket.priority > earlier.priority)
