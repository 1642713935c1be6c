"""What a driver tells the dispatcher about a request that has left the queue. Pure."""

import math
from typing import Any

from splitserve.policy import forecast, queue, room
from splitserve.policy.books import GENERATING, NONE, PREFILL, Books
from splitserve.policy.routing import route_handoff

# The mean answer is of about so many recent ones. At first, the plan's counts as a few.
_NUM_ANSWERS, _PLANS_WEIGHT = 256, 8


def note_cached(books: Books, worker: Any, device_tokens: int, host_tokens: int) -> None:
    """The first tokens of the prompt in question that each of the worker's tiers has."""
    hit_tokens, cached = books.pools[worker.pool].hit_tokens, max(device_tokens, host_tokens)
    worker.cached = cached - cached % hit_tokens
    worker.on_host = worker.cached - (device_tokens - device_tokens % hit_tokens)


def start_prompt(books: Books, slot: int, index: int, now_ms: float) -> None:
    """The request goes to this worker. The workers' `cached` must be of its prompt."""
    state, ticket, worker = books.state[0], books.tickets[slot], books.workers[index]
    ticket.prompt_worker, ticket.queued_tokens = index, ticket.prompt_tokens - worker.cached
    # A whole number, so that sums of it return to exactly zero.
    ticket.work_ms = float(math.ceil(forecast.prompt_ms(books, worker, ticket.prompt_tokens)))
    if not worker.num_prompts:
        worker.overdue_ms = now_ms + ticket.work_ms * books.pools[worker.pool].num_ranks
    worker.num_prompts += 1
    worker.queued_tokens += ticket.queued_tokens
    worker.work_ms += ticket.work_ms
    worker.due_ms = max(worker.due_ms, now_ms) + ticket.work_ms
    state.turn += 1
    worker.last_turn = state.turn
    weight = 1 / min(state.turn, _NUM_ANSWERS)
    state.computed_tokens += weight * (ticket.queued_tokens - state.computed_tokens)
    state.num_served += 1
    books.tenants[ticket.tenant].served_tokens += ticket.prompt_tokens
    if worker.pool == PREFILL:
        ticket.awaits_decode = 1
        state.num_awaiting_decode += 1
        state.awaiting_tokens += ticket.prompt_tokens
    else:
        room.note_prompt(books, worker, ticket.prompt_tokens, now_ms)
        start_decode(books, ticket, index)


def restore(books: Books, slot: int, index: int) -> None:
    """Enter a request that another dispatcher had served. `index` is its decode worker, or NONE."""
    ticket = books.tickets[slot]
    books.state[0].num_served += 1
    books.tenants[ticket.tenant].served_tokens += ticket.prompt_tokens
    if index != NONE:
        start_decode(books, ticket, index)


def prefilled(books: Books, slot: int, now_ms: float) -> None:
    """Its worker has answered the prompt, or never will."""
    ticket = books.tickets[slot]
    if ticket.prompt_worker == NONE:
        return
    worker, ticket.prompt_worker = books.workers[ticket.prompt_worker], NONE
    worker.num_prompts -= 1
    worker.queued_tokens -= ticket.queued_tokens
    worker.work_ms -= ticket.work_ms
    worker.due_ms = now_ms + worker.work_ms
    # A prompt lies on one rank, and may be alone there.
    worker.overdue_ms = now_ms + worker.work_ms * books.pools[worker.pool].num_ranks
    wake(books, now_ms)


def hand_off(books: Books, slot: int, now_ms: float) -> int:
    """The worker that is to pull its KV and generate. `cached` must be of its prompt."""
    index = route_handoff(books, now_ms)
    books.workers[index].last_turn = books.state[0].turn
    start_decode(books, books.tickets[slot], index)
    return index


def start_decode(books: Books, ticket: Any, index: int) -> None:
    """What every generating worker has of a prompt is a system prompt, whose KV is shared."""
    _stop_awaiting(books, ticket)
    ticket.decode_worker = index
    ticket.common_tokens = books.workers[index].cached
    for other in books.workers:
        if not ticket.common_tokens:
            break
        if other.pool == GENERATING and other.is_usable:
            ticket.common_tokens = min(ticket.common_tokens, other.cached)
    worker = books.workers[index]
    worker.in_flight += 1
    worker.prompt_tokens += ticket.prompt_tokens
    worker.common_tokens += ticket.common_tokens


def generated(books: Books, index: int, num_tokens: int) -> None:
    books.workers[index].generated_tokens += num_tokens


def leave_decode(books: Books, slot: int, num_generated: int) -> None:
    """`num_generated` is all that `generated` was told of it."""
    ticket = books.tickets[slot]
    if ticket.decode_worker != NONE:
        worker, ticket.decode_worker = books.workers[ticket.decode_worker], NONE
        worker.in_flight -= 1
        worker.prompt_tokens -= ticket.prompt_tokens
        worker.common_tokens -= ticket.common_tokens
        worker.generated_tokens -= num_generated


def leave(books: Books, slot: int, num_generated: int, answer_tokens: int, now_ms: float) -> None:
    """A request that was not refused is gone. `answer_tokens` is 0 unless its answer ended."""
    state, ticket = books.state[0], books.tickets[slot]
    if ticket.is_waiting:
        queue.remove(books, slot)
    else:
        prefilled(books, slot, now_ms)
        leave_decode(books, slot, num_generated)
        _stop_awaiting(books, ticket)
        state.num_served -= 1
        books.tenants[ticket.tenant].served_tokens -= ticket.prompt_tokens
    if answer_tokens:
        state.num_answers += 1
        weight = 1 / min(state.num_answers + _PLANS_WEIGHT, _NUM_ANSWERS)
        state.answer_tokens += weight * (answer_tokens - state.answer_tokens)
        state.answer_square += weight * (float(answer_tokens) ** 2 - state.answer_square)
    wake(books, now_ms)


def wake(books: Books, now_ms: float) -> None:
    """Something has changed that may let a waiting request go."""
    if books.state[0].num_waiting:
        books.state[0].wake_ms = now_ms


def _stop_awaiting(books: Books, ticket: Any) -> None:
    books.state[0].num_awaiting_decode -= ticket.awaits_decode
    books.state[0].awaiting_tokens -= ticket.awaits_decode * ticket.prompt_tokens
    ticket.awaits_decode = 0
