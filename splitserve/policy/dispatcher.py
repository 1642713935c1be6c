"""Who goes next, who waits and who is refused: one rule for the router and the simulator. Pure.

A driver calls `arrive` for each request. Whenever `State.wake_ms` has come, it takes `next_in_line`
and calls `decide` on it, until the answer is to wait. It reports the rest to `bookkeeping`.

A request waits until a worker can start on it and its answer has room. Those that can still be on
time go first. The others go when none of those waits, or at the cap. That is an overload only once
more of them reach the cap than the percentile allows. Outside one, only a full queue refuses.
"""

import math
from typing import Any

from splitserve.policy import bookkeeping, forecast, queue
from splitserve.policy.books import GENERATING, NONE, PREFILL, Books
from splitserve.policy.placement import place_turn
from splitserve.policy.routing import AT_ONCE, PATIENT, URGENT, route_prompt

# What `arrive` and `decide` answer, where it is not a worker's index.
WAIT, NO_WORKER, REFUSE_TTFT, REFUSE_TPOT, REFUSE_QUEUE_FULL = NONE, -2, -3, -4, -5
CAP_BOUNDS = 4  # nobody waits in the queue for longer than so many TTFT bounds
# With less than this share of the bound to spare, a request is urgent. In an overload, the queue is
# kept this short, so that those who are admitted are on time whatever the forecast missed.
_PATIENT_SHARE = 0.5
_NUM_RECENT = 256  # arrivals, over which the longest prompt is forgotten
_MOST_SESSION_TICKS = 1024  # in a bound, however short a step, since long contexts are slow to find
_TICKS_A_BOUND = 64  # room also comes with time alone, so a queue is looked at this often


def arrive(books: Books, slot: int, now_ms: float) -> int:
    """Put a request into the queue, or refuse it. The workers' `cached` must be of its prompt."""
    state, rules, ticket = books.state[0], books.rules[0], books.tickets[slot]
    ticket.arrived_ms, ticket.least_ms = now_ms, math.inf
    ticket.is_waiting = ticket.is_late = ticket.awaits_decode = 0
    ticket.prompt_worker = ticket.decode_worker = NONE
    for pool in (PREFILL, GENERATING):
        if books.pools[pool].num_usable and forecast.takes_prompts(books, pool):
            least_ms = forecast.first_token_ms(books, _quickest(books, pool), ticket.prompt_tokens)
            ticket.least_ms = min(ticket.least_ms, least_ms)
    feasible_ms = ticket.least_ms if ticket.least_ms < rules.ttft_ms else 0.0
    state.longest_ms = max(state.longest_ms * (1 - 1 / _NUM_RECENT), feasible_ms)
    if rules.may_refuse and not (ticket.is_admitted or _is_expected(books)):
        most = rules.max_queued * max(books.pools[GENERATING].num_usable, 1)
        if state.num_waiting >= most and queue.num_ahead(books, ticket) >= most:
            return REFUSE_QUEUE_FULL
        if state.overload > 0 and _would_wait_too_long(books, slot, now_ms):
            return _refuse(books)
    queue.append(books, slot)
    state.wake_ms = now_ms
    return WAIT


def next_in_line(books: Books, now_ms: float) -> int:
    """The request to `decide` on now, or NONE."""
    state = books.state[0]
    oldest: int = state.oldest
    if oldest == NONE:
        state.wake_ms = math.inf
        return NONE
    end_ms = books.tickets[oldest].arrived_ms + cap_ms(books)
    state.wake_ms = min(now_ms + _tick_ms(books), end_ms)
    return oldest if now_ms >= end_ms else queue.first(books, now_ms, state.overload > 0)


def decide(books: Books, slot: int, now_ms: float) -> int:
    """Its worker, a refusal, or WAIT. The workers' `cached` must be of its prompt."""
    state, rules, ticket = books.state[0], books.rules[0], books.tickets[slot]
    _fade_counts(books, now_ms)
    has_prompt_worker = books.pools[PREFILL].num_usable or rules.decode_can_prefill
    if not (books.pools[GENERATING].num_usable and has_prompt_worker):
        queue.remove(books, slot)
        return NO_WORKER
    is_at_cap = now_ms >= ticket.arrived_ms + cap_ms(books)
    if is_at_cap and not ticket.is_admitted:
        if state.overload > 0 or state.recently_forced > rules.late_share * state.recently_served:
            state.has_overloaded = ticket.is_late = 1
            state.overload = _most_overload(books) * rules.may_refuse
        state.recently_forced += state.overload == 0
    if ticket.is_late and state.overload > 0:
        queue.remove(books, slot)
        return _refuse(books)

    urgency = AT_ONCE if is_at_cap or _is_expected(books) else _urgency(books, slot, now_ms)
    if urgency != AT_ONCE:  # one that is forced through tells nothing of what holds the others
        state.is_short_of_decode = 0
    if rules.has_sessions:
        index = place_turn(books, ticket, now_ms, urgency)
    else:
        index = route_prompt(books, ticket, now_ms, urgency)
    if index == NONE:
        return WAIT
    if urgency != AT_ONCE and _would_be_late(books, slot, index, now_ms):
        ticket.is_late, state.wake_ms = 1, now_ms  # someone else may go first
        return WAIT
    queue.remove(books, slot)
    bookkeeping.start_prompt(books, slot, index, now_ms)
    state.recently_served += 1
    if not state.num_waiting and now_ms - ticket.arrived_ms < _tick_ms(books):
        state.overload = max(state.overload - 1, 0.0)
    return index


def cap_ms(books: Books) -> float:
    rules = books.rules[0]
    return CAP_BOUNDS * rules.ttft_ms if rules.has_bounds else math.inf


def _quickest(books: Books, pool: int) -> Any:
    """The pool's worker that has the most of the prompt cached, and then the smallest batch."""
    best, least = 0, math.inf
    for index in range(len(books.workers)):
        worker = books.workers[index]
        rank = worker.in_flight - worker.cached * 2.0**20
        if rank < least and worker.pool == pool and worker.is_usable:
            best, least = index, rank
    return books.workers[best]


def _urgency(books: Books, slot: int, now_ms: float) -> int:
    ticket = books.tickets[slot]
    if ticket.is_late or (books.state[0].overload > 0 and not _is_bystander(books, ticket.tenant)):
        return PATIENT
    slack_ms = queue.slack_ms(books, ticket, queue.soonest_start_ms(books, now_ms))
    return URGENT if slack_ms < _PATIENT_SHARE * books.rules[0].ttft_ms else PATIENT


def _is_bystander(books: Books, tenant: int) -> bool:
    """An overload is another tenant's doing if that is being served over twice as much."""
    most = 0
    for other in books.tenants:
        most = max(most, other.served_tokens)
    return bool(2 * books.tenants[tenant].served_tokens < most)


def _would_wait_too_long(books: Books, slot: int, now_ms: float) -> bool:
    """For the longest of the recent prompts, or short ones would keep all the long ones out."""
    state, ticket = books.state[0], books.tickets[slot]
    _fade_counts(books, now_ms)
    slack_ms = queue.slack_ms(books, ticket, queue.soonest_start_ms(books, now_ms))
    wait_ms = max(_PATIENT_SHARE * (slack_ms + ticket.least_ms - state.longest_ms), 0.0)
    most_ahead = wait_ms * state.recently_served / cap_ms(books)
    return bool(slack_ms < 0 or queue.num_ahead(books, ticket) > most_ahead)


def _would_be_late(books: Books, slot: int, index: int, now_ms: float) -> bool:
    """On the worker that it would get, though not at best. It matters only if others want that."""
    state, ticket, worker = books.state[0], books.tickets[slot], books.workers[index]
    is_wanted = state.num_waiting > 1 or state.overload > 0
    if ticket.is_late or ticket.is_admitted or not (books.rules[0].has_bounds and is_wanted):
        return False
    ttft_ms = forecast.ttft_ms(books, ticket, worker, now_ms)
    if state.overload > 0 and (worker.num_prompts or state.num_waiting > 1):
        ttft_ms += forecast.crowding_ms(books, worker)
    return bool(ttft_ms > books.rules[0].ttft_ms)


def _refuse(books: Books) -> int:
    """Each refusal prolongs an overload, as each request that need not wait shortens it."""
    state = books.state[0]
    state.overload = min(state.overload + 1, _most_overload(books))
    return REFUSE_TPOT if state.is_short_of_decode else REFUSE_TTFT


def _fade_counts(books: Books, now_ms: float) -> None:
    state = books.state[0]
    kept = math.exp((state.counted_at_ms - now_ms) / cap_ms(books))
    state.recently_served *= kept
    state.recently_forced *= kept
    state.overload = min(state.overload, _most_overload(books))
    state.counted_at_ms = now_ms


def _most_overload(books: Books) -> float:
    """An overload ends once each request in flight has been followed by one that did not wait."""
    return float(books.state[0].num_served + books.state[0].num_waiting)


def _is_expected(books: Books) -> bool:
    return bool(books.state[0].num_served < books.rules[0].concurrency)


def _tick_ms(books: Books) -> float:
    pool, rules = books.pools[PREFILL], books.rules[0]
    full_step_ms = pool.empty_step_ms + pool.max_num_tokens * pool.token_ms
    tick_ms: float = min(rules.ttft_ms / _TICKS_A_BOUND, full_step_ms / 2)
    least_ms: float = rules.has_sessions * rules.ttft_ms / _MOST_SESSION_TICKS
    return max(tick_ms, least_ms)
