"""The clients' part: when the next query arrives, which for sessions depends on the answers."""

import numpy as np

from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.state import NONE, Array, World


@inlined
def next_arrival_ms(world: World) -> float:
    run = world.run[0]
    if run.next_query == len(world.arrivals_ms) or (len(world.turns) and not run.num_paused):
        return np.inf
    arrival_ms: float = world.arrivals_ms[world.paused[0] if len(world.turns) else run.next_query]
    return arrival_ms


@inlined
def take_arrival(world: World, now_ms: float) -> int:
    run = world.run[0]
    query: int = run.next_query
    run.next_query += 1
    run.last_sent_ms = now_ms
    if len(world.turns):
        query = world.paused[0]
        run.num_paused -= 1
        _sink(world.paused, run.num_paused, world.arrivals_ms)
        world.is_warmup[query] = now_ms < run.settled_ms
        if not (world.is_warmup[query] or run.has_settled):
            run.has_settled, world.books.state[0].has_overloaded = 1, 0
            _forget_totals(world.workers, world.ranks)
    return query


@inlined
def follow(world: World, query: int, now_ms: float) -> None:
    """The client has this query's whole answer, and sends whatever waited for that."""
    run = world.run[0]
    if run.num_sent < len(world.arrivals_ms):
        world.arrivals_ms[run.num_sent] = now_ms + run.mean_ingress_ms
        run.num_sent += 1
    if not len(world.turns):
        return
    if query == run.last_primer:
        run.settled_ms = now_ms + run.settle_ms
    if world.turns[query].is_last:
        run.next_query = len(world.arrivals_ms)
    turn = world.turns[query].first_follower
    while turn != NONE:
        world.arrivals_ms[turn] = now_ms + run.delivery_ms + world.turns[turn].wait_ms
        _rise(world.paused, run.num_paused, world.arrivals_ms, turn)
        run.num_paused += 1
        turn = world.turns[turn].next_follower


@compiled
def _forget_totals(workers: Array, ranks: Array) -> None:
    for rank in ranks:
        rank.queue_ms = 0.0
    for each in workers:
        each.num_local = each.num_prefill_tokens = 0
        each.num_counted_steps = each.num_counted_decodes = 0
        each.busy_ms = each.prefill_ms = each.handoff_ms = 0.0
        each.kv_full_ms = each.batch_full_ms = each.budget_full_ms = 0.0


@compiled
def _rise(heap: Array, place: int, times_ms: Array, turn: int) -> None:
    """Add a turn to a heap of `place` turns."""
    while place and times_ms[heap[(place - 1) >> 1]] > times_ms[turn]:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = turn


@compiled
def _sink(heap: Array, size: int, times_ms: Array) -> None:
    """Drop the first of a heap that had one more than `size`."""
    turn, place, below = heap[size], 0, 1
    while below < size:
        below += below + 1 < size and times_ms[heap[below + 1]] < times_ms[heap[below]]
        if times_ms[turn] <= times_ms[heap[below]]:
            break
        heap[place], place, below = heap[below], below, 2 * below + 1
    heap[place] = turn
