"""The router's part: admit a request, choose its workers, and record how it was served."""

import numpy as np

from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import push
from harness.plan.simulator.state import INBOUND, NONE, UNNOTICED, WAITING, Array, Record, World
from splitserve.policy import admission, routing
from splitserve.policy.forecast import Backlog


@inlined
def wake(world: World, index: int) -> None:
    """Have an idle worker schedule a step, once the present event has been handled."""
    run, worker = world.run[0], world.workers[index]
    if not (worker.is_stepping or worker.is_woken):
        worker.is_woken = True
        world.woken[run.num_woken] = index
        run.num_woken += 1


@inlined
def arrive(world: World, now_ms: float) -> None:
    run = world.run[0]
    query = run.next_query
    run.next_query += 1
    run.last_sent_ms = now_ms
    if run.has_admission and not _admits(world, query, now_ms):
        world.ttft_ms[query] = world.latency_ms[query] = np.inf
        return
    if run.num_free_slots:
        run.num_free_slots -= 1
        slot = world.free_slots[run.num_free_slots]
    else:
        slot = run.num_slots
        run.num_slots += 1
    request, prompt, terms = (
        world.requests[slot],
        world.prompt_lens[query],
        world.terms[0],
    )
    request.query = query
    request.prompt = request.length = prompt
    request.final_length = prompt + world.output_lens[query]
    # Workers see the arrivals as they are given. The way there is counted back from that.
    ingress_ms = terms.ingress_base_ms + prompt * terms.ingress_token_ms
    request.sent_ms = world.arrivals_ms[query] - ingress_ms
    request.first_token_ms = np.inf
    request.computed = request.has_run = 0
    request.joined_clock = NONE
    index = _route(world, prompt, query)
    worker = world.workers[index]
    world.queued[index] += prompt
    if not worker.only_prefills:
        world.held[index] += prompt
        worker.in_flight += 1
        worker.num_local += 1
        if run.has_admission:
            admission.record_local_prefill(world.admission[0], prompt)
    push(world.queues[_place(worker, world.ranks), WAITING], world.requests, slot)
    wake(world, index)


@inlined
def hand_off(world: World, source_rank: int, slot: int) -> None:
    """The prefill rank keeps the request's blocks until they have been pulled."""
    run, request = world.run[0], world.requests[slot]
    first = run.num_prefill
    turn: Record = np.int64(request.query)  # or numba would compile the choice for 32 bits too
    index = first + routing.choose_decode(world.held[first:], world.queued[first:], turn)
    worker = world.workers[index]
    request.source = source_rank
    if run.holds_first_token:
        request.first_token_ms = np.inf
    request.final_length += run.resamples_first_token  # prefill's token is not one of the answer's
    world.held[index] += request.length
    worker.in_flight += 1
    kind = UNNOTICED if run.overlaps_steps else INBOUND
    push(world.queues[_place(worker, world.ranks), kind], world.requests, slot)
    wake(world, index)


@inlined
def finish(world: World, slot: int, now_ms: float) -> None:
    run, request = world.run[0], world.requests[slot]
    query, ttft_ms = request.query, request.first_token_ms - request.sent_ms
    world.ttft_ms[query] = ttft_ms
    after_ms = now_ms - request.first_token_ms + run.delivery_ms * (world.output_lens[query] > 1)
    world.latency_ms[query] = ttft_ms + after_ms
    run.num_late_ttft += ttft_ms > run.ttft_bound_ms
    run.num_late_tpot += after_ms > run.tpot_bound_ms * (world.output_lens[query] - 1)
    run.ended_ms = now_ms
    world.free_slots[run.num_free_slots] = slot
    run.num_free_slots += 1
    if run.num_sent < len(world.arrivals_ms):
        world.arrivals_ms[run.num_sent] = now_ms + run.mean_ingress_ms
        run.num_sent += 1


@compiled
def _place(worker: Record, ranks: Array) -> int:
    """The worker's rank with the fewest requests takes one more."""
    best: int = worker.first_rank
    for index in range(best + 1, worker.end_rank):
        if ranks[index].num_requests < ranks[best].num_requests:
            best = index
    ranks[best].num_requests += 1
    return best


@inlined
def _route(world: World, prompt: int, turn: int) -> int:
    run = world.run[0]
    first: int = run.num_prefill
    remote = routing.choose_prefill(world.queued[:first], turn) if first else NONE
    if first and not run.is_hybrid:
        return remote
    local = first + routing.choose_decode(world.held[first:], world.queued[first:], turn)
    if not first:
        return local
    is_local = routing.prefills_locally(
        prompt,
        world.queued[remote],
        world.queued[local],
        world.held[local],
        world.workers[local].in_flight,
        world.remote,
        world.local,
        run.ttft_bound_ms,
        run.tpot_bound_ms,
    )
    return local if is_local else remote


@compiled
def _admits(world: World, query: int, now_ms: float) -> bool:
    run, state, limits = world.run[0], world.admission[0], world.limits[0]
    first, num_workers, last = run.num_prefill, len(world.workers), len(world.terms) - 1
    prefill_queued, decode_queued, held, generating = world.queued[0], world.queued[first], 0, 0
    for index in range(first):
        prefill_queued = min(prefill_queued, world.queued[index])
    for index in range(first, num_workers):
        decode_queued = min(decode_queued, world.queued[index])
        held += world.held[index]
        generating += world.workers[index].in_flight
    backlog = Backlog(
        first,
        num_workers - first,
        prefill_queued,
        decode_queued,
        run.num_slots - run.num_free_slots,
        held / max(generating, 1),
        1.0,
        1.0,
    )
    prompt, output = world.prompt_lens[query], world.output_lens[query]
    admission.record_offer(state, limits, run.tpot_bound_ms, 1.0, backlog, now_ms, prompt, output)
    prefill = (world.capacities[0], world.terms[0], world.dense_ms[0])
    decode = (world.capacities[last], world.terms[last], world.dense_ms[last])
    verdict = admission.decide(state, limits, 1.0, prefill, decode, backlog)
    world.forecasts_ms[query, 0] = state.ttft_ms
    world.forecasts_ms[query, 1] = state.tpot_ms
    return verdict == admission.ADMIT
