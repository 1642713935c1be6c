"""The router's part: admit a request, choose its workers, and record how it was served."""

import numpy as np

from harness.plan.simulator import prefix_tree
from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import push
from harness.plan.simulator.skipping import catch_up, interrupt
from harness.plan.simulator.state import INBOUND, NONE, UNNOTICED, WAITING, Cache, Record, World
from harness.plan.simulator.turns import follow, take_arrival
from splitserve.engine.ranks import CACHE_AFFINITY
from splitserve.policy import bookkeeping, dispatcher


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
    run, query = world.run[0], take_arrival(world, now_ms)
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
    world.books.tickets[slot].prompt_tokens = prompt
    _look_up(world, slot, now_ms)
    if dispatcher.arrive(world.books, slot, now_ms) != dispatcher.WAIT:
        _refuse(world, slot)


@inlined
def dispatch(world: World, now_ms: float) -> None:
    while True:
        slot = dispatcher.next_in_line(world.books, now_ms)
        if slot == NONE:
            return
        _look_up(world, slot, now_ms)
        index = dispatcher.decide(world.books, slot, now_ms)
        if index == dispatcher.WAIT:
            return
        if index < 0:
            _refuse(world, slot)
        else:
            world.workers[index].num_local += not world.workers[index].only_prefills
            _send(world, index, WAITING, slot)


@inlined
def hand_off(world: World, source_rank: int, slot: int) -> None:
    """The prefill rank keeps the request's blocks until they have been pulled."""
    run, request = world.run[0], world.requests[slot]
    _look_up(world, slot, request.prefilled_ms)
    index = bookkeeping.hand_off(world.books, slot, request.prefilled_ms)
    request.source, request.leased = source_rank, request.held
    if run.holds_first_token:
        request.first_token_ms = np.inf
    request.final_length += run.resamples_first_token  # prefill's token is not one of the answer's
    bookkeeping.generated(world.books, index, 1)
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
    bookkeeping.leave(
        world.books, slot, request.length - request.prompt, world.output_lens[query], now_ms
    )
    _free(world, slot)
    follow(world, query, now_ms)


@inlined
def _refuse(world: World, slot: int) -> None:
    query = world.requests[slot].query
    world.ttft_ms[query] = world.latency_ms[query] = np.inf
    _free(world, slot)


@inlined
def _free(world: World, slot: int) -> None:
    world.free_slots[world.run[0].num_free_slots] = slot
    world.run[0].num_free_slots += 1


@inlined
def _look_up(world: World, slot: int, now_ms: float) -> None:
    catch_up(world, now_ms)
    if world.run[0].caches:
        query: Record = np.int64(world.requests[slot].query)  # or numba compiles for 32 bits too
        prefix_tree.tokens_by_worker(world.cache, query, world.prompt_lens[query], world.cached)
        books, count = world.books, len(world.workers)
        for index in range(count):
            on_device, on_host = world.cached[index], world.cached[count + index]
            bookkeeping.note_cached(books, books.workers[index], on_device, on_host)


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
    interrupt(world, world.workers[index])
    wake(world, index)


@compiled
def _best_rank(cache: Cache, worker: Record, request: Record) -> int:
    """As `WorkerScheduler._place`."""
    best, least = NONE, 0
    for index in range(worker.first_rank, worker.end_rank):
        rank, cost = cache.pools[index], cache.pools[index].num_requests
        if rank.caches:
            limit = (request.length - 1) // rank.block_size
            num_found = prefix_tree.match(cache, rank, request.query, limit)[0]
            num_found = max(num_found, prefix_tree.on_host(cache, rank, request.query, limit))
            cost = cost * (limit + 1) - CACHE_AFFINITY * num_found
        if best == NONE or cost < least:
            best, least = index, cost
    return best
