"""`splitserve.engine.scheduler`'s decisions, at a cost that does not grow with the batch.

Decoding requests are never visited one by one. `growers[phase]` counts those that need a new block
at that phase, and `buckets[clock % NUM_BUCKETS]` lists those that end at that clock.
"""

from harness.plan.simulator import prefix_tree
from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import pop, push, push_front, start_running, stop_running
from harness.plan.simulator.state import (
    INBOUND,
    LOADED,
    NONE,
    NUM_BUCKETS,
    PREEMPTED,
    PULLING,
    SAMPLING,
    WAITING,
    Array,
    Cache,
    Record,
    World,
)

# What kept a request waiting. Of several ranks' answers, the largest is reported.
NOTHING, BUDGET, BATCH, KV = range(4)


@compiled
def blocks_for(rank: Record, num_tokens: int) -> int:
    count: int = (num_tokens + rank.block_size - 1) // rank.block_size
    return count


@inlined
def publish(cache: Cache, rank: Record, request: Record, num_computed: int) -> None:
    if rank.caches:
        count = num_computed // rank.block_size
        request.held = prefix_tree.publish(cache, rank, request.query, request.held, count)


@inlined
def give_back(cache: Cache, rank: Record, query: int, held: int, num_covered: int) -> None:
    """Free a state and the blocks of so many tokens, whose published ones end with `held`."""
    rank.free_blocks += rank.state_blocks
    if rank.caches:
        if rank.host_blocks:
            prefix_tree.offload(cache, rank, query, cache.nodes[held].end)
        prefix_tree.give_back(cache, rank, held, blocks_for(rank, num_covered))
    else:
        rank.free_blocks += blocks_for(rank, num_covered)


@inlined
def take_blocks(cache: Cache, rank: Record, count: int) -> None:
    """Empty ones first."""
    rank.free_blocks -= count
    if rank.num_cached > rank.free_blocks:
        prefix_tree.evict(cache, rank, rank.free_blocks)


@compiled
def start_decoding(
    rank: Record, requests: Array, growers: Array, buckets: Array, slot: int
) -> None:
    request = requests[slot]
    request.offset = request.length - rank.clock
    request.phase = (rank.phase + 1 - request.length) % rank.block_size
    request.end_clock = rank.clock + request.final_length - request.length - 1
    growers[request.phase] += 1
    request.next = buckets[request.end_clock % NUM_BUCKETS]
    buckets[request.end_clock % NUM_BUCKETS] = slot
    rank.num_decoding += 1
    rank.num_context_tokens += request.length


@compiled
def join_pulled(rank: Record, requests: Array, growers: Array, buckets: Array, slot: int) -> None:
    """A hand-off whose KV has arrived decodes from the next step on."""
    request = requests[slot]
    start_running(rank, requests, slot)
    start_decoding(rank, requests, growers, buckets, slot)
    request.joined_clock = rank.clock
    request.has_run = 1
    rank.num_joined += 1
    rank.num_pregrown += request.phase == rank.phase


@inlined
def next_ended(rank: Record, requests: Array, buckets: Array) -> int:
    """A request whose last token the clock has just passed, or NONE.

    With a cache it is the oldest, since blocks are evicted in the order of their release.
    """
    slot, oldest = buckets[(rank.clock - 1) % NUM_BUCKETS], NONE
    while slot != NONE and (oldest == NONE or rank.caches):
        has_ended = requests[slot].end_clock == rank.clock - 1
        if has_ended and (oldest == NONE or requests[slot].serial < requests[oldest].serial):
            oldest = slot
        slot = requests[slot].next
    return oldest


@compiled
def stop_decoding(rank: Record, requests: Array, growers: Array, buckets: Array, slot: int) -> None:
    request = requests[slot]
    before = buckets[request.end_clock % NUM_BUCKETS]
    if before == slot:
        buckets[request.end_clock % NUM_BUCKETS] = request.next
    else:
        while requests[before].next != slot:
            before = requests[before].next
        requests[before].next = request.next
    request.length = request.offset + rank.clock
    growers[request.phase] -= 1
    rank.num_decoding -= 1
    rank.num_context_tokens -= request.length


@inlined
def schedule(world: World, index: int, gain: int, now_ms: float) -> int:
    """Fill a rank's part of the next step, and return what kept a request out of it."""
    rank = world.ranks[index]
    rank.num_chunk_tokens = rank.num_extra_decodes = rank.num_extra_context = 0
    rank.num_new_requests = rank.gain = 0
    rank.num_prefill_pairs = 0.0
    limit = NOTHING
    for turn in range(2):
        if turn == rank.prefill_first:
            if rank.num_decoding and not rank.num_chunk_tokens:
                limit = max(limit, _grow(world, index, gain))
        else:
            limit = max(limit, _prefill(world, index, limit == NOTHING, now_ms))
    return limit


@inlined
def _grow(world: World, index: int, gain: int) -> int:
    """Give every decode the blocks for `gain` more tokens. Return KV if that took a preemption."""
    rank, growers, limit = world.ranks[index], world.growers[index], NOTHING
    while True:
        num_blocks, phase = -rank.num_pregrown, rank.phase
        for _ in range(gain):
            num_blocks += growers[phase]
            phase = 0 if phase + 1 == rank.block_size else phase + 1
        if num_blocks <= rank.free_blocks:
            break
        queues, buckets = world.queues[index], world.buckets[index]
        _preempt_newest(world.cache, rank, world.requests, queues, growers, buckets)
        limit = KV
    take_blocks(world.cache, rank, num_blocks)
    rank.num_pregrown = 0
    rank.num_new_requests += rank.num_joined
    rank.gain = gain if rank.num_decoding else 0
    return limit


@inlined
def _prefill(world: World, index: int, admits: bool, now_ms: float) -> int:
    rank, queues = world.ranks[index], world.queues[index]
    requests, cache = world.requests, world.cache
    budget = rank.max_num_tokens - (rank.num_decoding * rank.tokens_fed if rank.gain else 0)
    if rank.unfinished != NONE:
        _take_chunk(rank, requests, queues, rank.unfinished, budget, now_ms)
    while queues[LOADED].head != NONE and rank.num_chunk_tokens < budget:
        slot = pop(queues[LOADED], requests)
        start_running(rank, requests, slot)
        _take_chunk(rank, requests, queues, slot, budget, now_ms)
    if not admits:
        return KV
    for kind in range(PREEMPTED, WAITING + 1):
        while queues[kind].head != NONE:
            request, num_found, num_cached = requests[queues[kind].head], 0, 0
            limit = (request.length - 1) // rank.block_size
            if rank.caches:
                num_found, num_cached = prefix_tree.match(cache, rank, request.query, limit)
            num_lacking = blocks_for(rank, request.length) + rank.state_blocks - num_found
            if num_lacking > rank.free_blocks - num_cached:
                return KV
            if rank.num_admitted >= rank.max_batch_size:
                return BATCH
            if rank.num_chunk_tokens == budget and kind != INBOUND:
                return BUDGET
            slot = pop(queues[kind], requests)
            request.held, request.computed = rank.root, num_found * rank.block_size
            if num_found:
                request.held = prefix_tree.hold(cache, rank, request.query, rank.root, num_found)
            take_blocks(cache, rank, num_lacking)
            rank.num_admitted += 1
            request.num_pulled = request.prompt - request.computed
            if kind != INBOUND:
                num_stored = prefix_tree.on_host(cache, rank, request.query, limit)
                request.source = NONE
                request.num_pulled = max(num_stored - num_found, 0) * rank.block_size
                request.computed += request.num_pulled
            if kind == WAITING and request.computed:
                world.cached_lens[request.query] = request.computed
                world.host_lens[request.query] = request.num_pulled
            if kind == INBOUND or request.num_pulled:
                push(queues[PULLING], requests, slot)
            else:
                start_running(rank, requests, slot)
                _take_chunk(rank, requests, queues, slot, budget, now_ms)
    return NOTHING if rank.unfinished == NONE else BUDGET


@compiled
def _take_chunk(
    rank: Record, requests: Array, queues: Array, slot: int, budget: int, now_ms: float
) -> None:
    request = requests[slot]
    count = min(budget - rank.num_chunk_tokens, request.length - request.computed)
    samples = request.computed + count == request.length
    rank.num_chunk_tokens += count
    if count == 1 and samples and request.length > request.prompt:  # it costs what a decode does
        rank.num_extra_decodes += 1
        rank.num_extra_context += request.length
    else:
        rank.num_prefill_pairs += count * (request.computed + count / 2)
    request.computed += count
    if not request.has_run:
        request.has_run = 1
        rank.num_new_requests += 1
        if request.length == request.prompt:
            rank.queue_ms += now_ms - request.sent_ms
    rank.unfinished = NONE if samples else slot
    if samples:
        push(queues[SAMPLING], requests, slot)


@compiled
def _preempt_newest(
    cache: Cache, rank: Record, requests: Array, queues: Array, growers: Array, buckets: Array
) -> None:
    prefix_tree.evict(cache, rank, 0)  # older decodes have taken every free block by now
    slot = rank.newest
    request = requests[slot]
    if slot == rank.unfinished:
        rank.unfinished = NONE
        num_covered = request.length
    else:
        stop_decoding(rank, requests, growers, buckets, slot)
        publish(cache, rank, request, request.length - 1)
        num_covered = request.length - 1
        if request.joined_clock == rank.clock:  # it came with a block for its first token
            num_covered = request.length
            rank.num_pregrown -= request.phase == rank.phase
            rank.num_joined -= 1
            request.has_run = 0
            request.joined_clock = NONE
    stop_running(rank, requests, slot)
    give_back(cache, rank, request.query, request.held, num_covered)
    rank.num_preemptions += 1
    push_front(queues[PREEMPTED], requests, slot)
