"""The router's part: admit a request, choose its workers, and record how it was served."""

import numpy as np

from harness.plan.simulator import prefix_tree
from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import push
from harness.plan.simulator.state import INBOUND, NONE, UNNOTICED, WAITING, Cache, Record, World
from splitserve.engine.ranks import CACHE_AFFINITY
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
    workers = _workers_for(world, query, now_ms)
    if run.has_admission and not _admits(world, workers, query, now_ms):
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
    request.has_run = 0
    request.joined_clock = NONE
    index = routing.route_prompt(world.pools, workers, prompt, query)
    worker = world.workers[index]
    world.last_turn[index] = query
    request.num_queued_tokens = prompt - world.cached[index]
    world.queued[index] += request.num_queued_tokens
    request.work_ms = routing.prompt_ms(world.pools, workers, index, prompt)
    worker.work_ms += request.work_ms  # as `routing.PromptQueue`
    world.due_ms[index] = max(world.due_ms[index], now_ms) + request.work_ms
    if not worker.only_prefills:
        world.held[index] += prompt
        world.in_flight[index] += 1
        worker.num_local += 1
        if run.has_admission:
            admission.record_local_prefill(world.admission[0], request.num_queued_tokens)
    _send(world, index, WAITING, slot)


@inlined
def hand_off(world: World, source_rank: int, slot: int) -> None:
    """The prefill rank keeps the request's blocks until they have been pulled."""
    run, request = world.run[0], world.requests[slot]
    query: Record = np.int64(request.query)  # or numba would compile the choice for 32 bits too
    workers = _workers_for(world, query, request.prefilled_ms)
    index = routing.route_handoff(world.pools, workers, query)
    request.source, request.leased = source_rank, request.held
    if run.holds_first_token:
        request.first_token_ms = np.inf
    request.final_length += run.resamples_first_token  # prefill's token is not one of the answer's
    world.held[index] += request.length
    world.in_flight[index] += 1
    _send(world, index, UNNOTICED if run.overlaps_steps else INBOUND, slot)


@inlined
def stop_expecting(world: World, index: int, request: Record) -> None:
    """The worker has published the request's prompt, so its cache speaks for itself."""
    if request.expected != NONE:
        cache, pool = world.cache, world.cache.pools[len(world.ranks) + index]
        prefix_tree.give_back(cache, pool, request.expected, cache.nodes[request.expected].end)
        prefix_tree.evict(cache, pool, 0)


@inlined
def finish(world: World, slot: int, now_ms: float) -> None:
    run, request = world.run[0], world.requests[slot]
    query, ttft_ms = request.query, request.first_token_ms - request.sent_ms
    world.ttft_ms[query] = ttft_ms
    after_ms = now_ms - request.first_token_ms + run.delivery_ms * (world.output_lens[query] > 1)
    world.latency_ms[query] = ttft_ms + after_ms
    if not (len(world.is_warmup) and world.is_warmup[query]):
        run.num_late_ttft += ttft_ms > run.ttft_bound_ms
        run.num_late_tpot += after_ms > run.tpot_bound_ms * (world.output_lens[query] - 1)
    run.ended_ms = now_ms
    world.free_slots[run.num_free_slots] = slot
    run.num_free_slots += 1
    if run.num_sent < len(world.arrivals_ms):
        world.arrivals_ms[run.num_sent] = now_ms + run.mean_ingress_ms
        run.num_sent += 1


@inlined
def _workers_for(world: World, query: int, now_ms: float) -> routing.Workers:
    run = world.run[0]
    if run.caches:
        prefix_tree.tokens_by_worker(world.cache, query, world.prompt_lens[query], world.cached)
    return routing.Workers(
        run.num_prefill,
        now_ms,
        world.queued,
        world.due_ms,
        world.last_turn,
        world.held,
        world.in_flight,
        world.cached,
    )


@inlined
def _send(world: World, index: int, kind: int, slot: int) -> None:
    """Until the worker has the prompt, the router takes it to have what others may share of it."""
    request, cache = world.requests[slot], world.cache
    request.expected = NONE
    if world.run[0].caches:
        pool = cache.pools[len(world.ranks) + index]
        count = min(request.prompt, cache.segments[request.query].start) // pool.block_size
        if pool.caches and 0 < count <= pool.free_blocks:
            pool.free_blocks -= count
            request.expected = prefix_tree.publish(cache, pool, request.query, pool.root, count)
    best = world.workers[index].first_rank
    if world.workers[index].end_rank > best + 1:
        best = _best_rank(cache, world.workers[index], request)
    world.ranks[best].num_requests += 1
    push(world.queues[best, kind], world.requests, slot)
    wake(world, index)


@compiled
def _best_rank(cache: Cache, worker: Record, request: Record) -> int:
    """As `WorkerScheduler._place`."""
    best, least = NONE, 0
    for index in range(worker.first_rank, worker.end_rank):
        rank, cost = cache.pools[index], cache.pools[index].num_requests
        if rank.caches:
            limit = (request.length - 1) // rank.block_size
            num_found, _ = prefix_tree.match(cache, rank, request.query, limit)
            cost = cost * (limit + 1) - CACHE_AFFINITY * num_found
        if best == NONE or cost < least:
            best, least = index, cost
    return best


@compiled
def _admits(world: World, workers: routing.Workers, query: int, now_ms: float) -> bool:
    run, state, limits = world.run[0], world.admission[0], world.limits[0]
    first, num_workers, last = run.num_prefill, len(world.workers), len(world.terms) - 1
    prefill_queued, decode_queued, held, generating = world.queued[0], world.queued[first], 0, 0
    for index in range(first):
        prefill_queued = min(prefill_queued, world.queued[index])
    for index in range(first, num_workers):
        decode_queued = min(decode_queued, world.queued[index])
        held += world.held[index]
        generating += world.in_flight[index]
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
    hits, bound_ms = routing.expected_hits(world.pools, workers), run.tpot_bound_ms
    admission.record_offer(state, limits, bound_ms, 1.0, backlog, now_ms, prompt, output, hits)
    prefill = (world.capacities[0], world.terms[0], world.dense_ms[0])
    decode = (world.capacities[last], world.terms[last], world.dense_ms[last])
    verdict = admission.decide(state, limits, 1.0, prefill, decode, backlog)
    world.forecasts_ms[query, 0] = state.ttft_ms
    world.forecasts_ms[query, 1] = state.tpot_ms
    return verdict == admission.ADMIT
