"""The event loop: arrivals, routing, steps and pulls, on one clock in milliseconds."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.plan.simulator.scheduling import (
    BATCH,
    BUDGET,
    KV,
    blocks_for,
    join_pulled,
    schedule,
    start_decoding,
    take_ended,
)
from harness.plan.simulator.state import (
    INBOUND,
    NONE,
    PULLED,
    PULLING,
    SAMPLING,
    WAITING,
    Array,
    Record,
    compiled,
    pop,
    push,
    set_timer,
    stop_running,
)
from splitserve.policy import routing

_choose_prefill = compiled(routing.choose_prefill)
_choose_decode = compiled(routing.choose_decode)
_prefills_locally = compiled(routing.prefills_locally)


class World(NamedTuple):
    """Prefill workers come first. Timer `2 * i` ends worker `i`'s step, and the next its pull."""

    arrivals_ms: Array
    prompt_lens: Array
    output_lens: Array
    ttft_ms: Array  # the results, one for each query
    latency_ms: Array
    max_in_flight: int
    num_late: Array  # for TTFT, and for TPOT
    max_late: int  # beyond this the run has failed, and stops

    requests: Array
    free_slots: Array
    workers: Array
    queues: Array
    growers: Array
    buckets: Array
    dense_ms: Array  # [pool, tokens]
    times: Array
    soonest: Array

    num_prefill: int
    is_hybrid: bool
    queued: Array
    held: Array
    remote: routing.Pace
    local: routing.Pace
    ttft_bound_ms: float
    tpot_bound_ms: float


@compiled
def _route(world: World, prompt: int, turn: int) -> int:
    first = world.num_prefill
    if first and not world.is_hybrid:
        return _choose_prefill(world.queued[:first], turn)
    local = first + _choose_decode(world.held[first:], world.queued[first:], turn)
    if not first:
        return local
    remote = _choose_prefill(world.queued[:first], turn)
    keeps = _prefills_locally(
        prompt,
        world.queued[remote],
        world.queued[local],
        world.held[local],
        world.workers[local].in_flight,
        world.remote,
        world.local,
        world.ttft_bound_ms,
        world.tpot_bound_ms,
    )
    return local if keeps else remote


@compiled
def _start_pull(world: World, index: int, now_ms: float) -> None:
    """A worker pulls one hand-off at a time."""
    worker, slot = world.workers[index], world.queues[index, PULLING].head
    end_ms = np.inf
    if slot != NONE:
        num_tokens = world.requests[slot].prompt
        end_ms = now_ms + (worker.transfer_base_ms + num_tokens * worker.transfer_token_ms)
    set_timer(world.times, world.soonest, 2 * index + 1, end_ms)


@compiled
def _start_step(world: World, index: int, now_ms: float, counted: bool) -> None:
    worker, queues, requests = world.workers[index], world.queues[index], world.requests
    growers, buckets = world.growers[index], world.buckets[index]
    while queues[PULLED].head != NONE:
        join_pulled(worker, requests, growers, buckets, pop(queues[PULLED], requests))
    while True:
        num_preemptions = worker.num_preemptions
        limit = schedule(worker, requests, queues, growers, buckets, now_ms)
        num_decodes = worker.num_decoding + worker.num_extra_decodes
        num_tokens = num_decodes + worker.num_prefill_tokens
        if num_tokens or worker.num_preemptions == num_preemptions:
            break
    if queues[PULLING].head != NONE and world.times[2 * index + 1] == np.inf:
        _start_pull(world, index, now_ms)
    worker.is_stepping = num_tokens > 0
    step_ms = np.inf
    if num_tokens:
        step_ms = (
            world.dense_ms[worker.pool, num_tokens]
            + (worker.num_prefill_tokens > 0) * worker.prefill_step_ms
            + worker.num_prefill_tokens * worker.prefill_token_ms
            + worker.num_prefill_pairs * worker.pair_ms
            + num_decodes * worker.decode_ms
            + (worker.num_context_tokens + worker.num_extra_context) * worker.context_token_ms
            + worker.num_new_requests * worker.request_ms
        )
        worker.num_new_requests = 0
        worker.num_steps += 1
        if counted:
            worker.num_counted_steps += 1
            worker.num_counted_decodes += num_decodes
            worker.busy_ms += step_ms
            worker.kv_full_ms += step_ms * (limit == KV)
            worker.batch_full_ms += step_ms * (limit == BATCH)
            worker.budget_full_ms += step_ms * (limit == BUDGET)
    set_timer(world.times, world.soonest, 2 * index, now_ms + step_ms)


@compiled
def _finish(world: World, index: int, slot: int, now_ms: float, num_free: int) -> None:
    worker, request = world.workers[index], world.requests[slot]
    stop_running(worker, world.requests, slot)
    worker.free_blocks += blocks_for(worker, request.length - 1)
    if not worker.only_prefills:
        worker.in_flight -= 1
        world.held[index] -= request.length
    world.ttft_ms[request.query] = request.first_token_ms - request.arrived_ms
    world.latency_ms[request.query] = now_ms - request.arrived_ms
    world.num_late[0] += request.first_token_ms - request.arrived_ms > world.ttft_bound_ms
    world.num_late[1] += now_ms - request.first_token_ms > world.tpot_bound_ms * (
        request.output - 1
    )
    world.free_slots[num_free] = slot


@compiled
def _hand_off(world: World, source: int, slot: int, now_ms: float, counted: bool) -> None:
    """The prefill worker keeps the request's blocks until they have been pulled."""
    request, first = world.requests[slot], world.num_prefill
    stop_running(world.workers[source], world.requests, slot)
    index = first + _choose_decode(world.held[first:], world.queued[first:], request.query)
    request.source = source
    world.held[index] += request.length
    world.workers[index].in_flight += 1
    push(world.queues[index, INBOUND], world.requests, slot)
    if not world.workers[index].is_stepping:
        _start_step(world, index, now_ms, counted)


@compiled
def _end_step(world: World, index: int, now_ms: float, num_free: int, counted: bool) -> int:
    """Record the step's tokens, and return the new number of free slots."""
    worker, requests = world.workers[index], world.requests
    growers, buckets = world.growers[index], world.buckets[index]
    worker.num_context_tokens += worker.num_decoding
    world.held[index] += worker.num_decoding
    worker.step += 1
    worker.phase = 0 if worker.phase + 1 == worker.block_size else worker.phase + 1
    while True:
        slot = take_ended(worker, requests, buckets, worker.step - 1, NONE)
        if slot == NONE:
            break
        growers[requests[slot].phase] -= 1
        _finish(world, index, slot, now_ms, num_free)
        num_free += 1
    sampling = world.queues[index, SAMPLING]
    while sampling.head != NONE:
        slot = pop(sampling, requests)
        request = requests[slot]
        if request.length == request.prompt:
            request.first_token_ms = now_ms
            world.queued[index] -= request.prompt
        request.length += 1
        world.held[index] += not worker.only_prefills
        if request.length == request.prompt + request.output:
            _finish(world, index, slot, now_ms, num_free)
            num_free += 1
        elif worker.only_prefills:
            _hand_off(world, index, slot, now_ms, counted)
        else:
            start_decoding(worker, requests, growers, buckets, slot)
    return num_free


@compiled
def _end_pull(world: World, index: int, now_ms: float, counted: bool) -> None:
    slot = pop(world.queues[index, PULLING], world.requests)
    request: Record = world.requests[slot]
    push(world.queues[index, PULLED], world.requests, slot)
    world.workers[index].handoff_ms += now_ms - request.first_token_ms
    _start_pull(world, index, now_ms)
    source = world.workers[request.source]
    source.free_blocks += blocks_for(source, request.prompt)
    if not source.is_stepping:
        # Widened, or numba would compile a second copy of the step for a 32-bit index.
        _start_step(world, np.int64(request.source), now_ms, counted)  # type: ignore[arg-type]


@compiled
def _arrive(world: World, query: int, slot: int) -> int:
    request = world.requests[slot]
    request.query = query
    request.prompt = request.length = world.prompt_lens[query]
    request.output = world.output_lens[query]
    request.arrived_ms = world.arrivals_ms[query]
    request.computed = request.has_run = 0
    request.handed_step = NONE
    index = _route(world, request.prompt, query)
    worker = world.workers[index]
    world.queued[index] += request.prompt
    if not worker.only_prefills:
        world.held[index] += request.prompt
        worker.in_flight += 1
        worker.num_local += 1
    push(world.queues[index, WAITING], world.requests, slot)
    return index


def _entry_point(sources: str) -> Callable[[World], float]:
    def run(world: World) -> float:
        """Serve every query, and return when the last was sent. Totals are counted until then."""
        assert sources  # numba keys its cache on this, and otherwise watches only this file
        query = num_free = num_slots = 0
        num_queries, now_ms, last_sent_ms = len(world.arrivals_ms), 0.0, 0.0
        while True:
            timer = world.soonest[1]
            counted = query < num_queries
            has_room = counted and num_slots - num_free < world.max_in_flight
            if has_room and world.arrivals_ms[query] < world.times[timer]:
                now_ms = last_sent_ms = max(now_ms, world.arrivals_ms[query])
                if num_free:
                    num_free -= 1
                    slot = world.free_slots[num_free]
                else:
                    slot = num_slots
                    num_slots += 1
                index = _arrive(world, query, slot)
                query += 1
            elif world.times[timer] == np.inf:
                assert num_free == num_slots, "a request can never be scheduled"
                return last_sent_ms
            else:
                now_ms, index = world.times[timer], timer >> 1
                if timer & 1:
                    _end_pull(world, index, now_ms, counted)
                else:
                    num_free = _end_step(world, index, now_ms, num_free, counted)
                    world.workers[index].is_stepping = False
                    if max(world.num_late[0], world.num_late[1]) > world.max_late:
                        return last_sent_ms
            if not world.workers[index].is_stepping:
                _start_step(world, index, now_ms, counted)

    return compiled(run, is_entry=True)


_SOURCES = (Path(routing.__file__), *sorted(Path(__file__).parent.glob("*.py")))
run = _entry_point(hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest())
