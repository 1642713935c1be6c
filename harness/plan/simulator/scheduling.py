"""`splitserve.engine.scheduler`'s decisions, at a cost that does not grow with the batch.

Decoding requests are never visited one by one. `growers[phase]` counts those that need a new block
at that phase, and `buckets[clock % NUM_BUCKETS]` lists those that end at that clock.
"""

from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import pop, push, push_front, start_running, stop_running
from harness.plan.simulator.state import (
    INBOUND,
    NONE,
    NUM_BUCKETS,
    PREEMPTED,
    PULLING,
    SAMPLING,
    WAITING,
    Array,
    Record,
)

# What kept a request waiting. Of several ranks' answers, the largest is reported.
NOTHING, BUDGET, BATCH, KV = range(4)


@compiled
def blocks_for(rank: Record, num_tokens: int) -> int:
    count: int = (num_tokens + rank.block_size - 1) // rank.block_size
    return count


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
    """A request whose last token the clock has just passed, or NONE."""
    slot: int = buckets[(rank.clock - 1) % NUM_BUCKETS]
    while slot != NONE and requests[slot].end_clock != rank.clock - 1:
        slot = requests[slot].next
    return slot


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
def schedule(
    rank: Record,
    requests: Array,
    queues: Array,
    growers: Array,
    buckets: Array,
    gain: int,
    now_ms: float,
) -> int:
    """Fill the rank's part of the next step, and return what kept a request out of it."""
    rank.num_chunk_tokens = rank.num_extra_decodes = rank.num_extra_context = 0
    rank.num_new_requests = rank.gain = 0
    rank.num_prefill_pairs = 0.0
    limit = NOTHING
    for turn in range(2):
        if turn == rank.prefill_first:
            if rank.num_decoding and not rank.num_chunk_tokens:
                limit = max(limit, _grow(rank, requests, queues, growers, buckets, gain))
        else:
            limit = max(limit, _prefill(rank, requests, queues, limit == NOTHING, now_ms))
    return limit


@inlined
def _grow(
    rank: Record, requests: Array, queues: Array, growers: Array, buckets: Array, gain: int
) -> int:
    """Give every decode the blocks for `gain` more tokens. Return KV if that took a preemption."""
    limit = NOTHING
    while True:
        num_blocks, phase = -rank.num_pregrown, rank.phase
        for _ in range(gain):
            num_blocks += growers[phase]
            phase = 0 if phase + 1 == rank.block_size else phase + 1
        if num_blocks <= rank.free_blocks:
            break
        _preempt_newest(rank, requests, queues, growers, buckets)
        limit = KV
    rank.free_blocks -= num_blocks
    rank.num_pregrown = 0
    rank.num_new_requests += rank.num_joined
    rank.gain = gain if rank.num_decoding else 0
    return limit


@inlined
def _prefill(rank: Record, requests: Array, queues: Array, admits: bool, now_ms: float) -> int:
    budget = rank.max_num_tokens - (rank.num_decoding * rank.tokens_fed if rank.gain else 0)
    if rank.unfinished != NONE:
        _take_chunk(rank, requests, queues, rank.unfinished, budget, now_ms)
    if not admits:
        return KV
    for kind in range(PREEMPTED, WAITING + 1):
        while queues[kind].head != NONE:
            num_blocks = blocks_for(rank, requests[queues[kind].head].length)
            if num_blocks > rank.free_blocks:
                return KV
            if rank.num_admitted >= rank.max_batch_size:
                return BATCH
            if rank.num_chunk_tokens == budget and kind != INBOUND:
                return BUDGET
            slot = pop(queues[kind], requests)
            rank.free_blocks -= num_blocks
            rank.num_admitted += 1
            if kind == INBOUND:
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
    rank: Record, requests: Array, queues: Array, growers: Array, buckets: Array
) -> None:
    slot = rank.newest
    request = requests[slot]
    if slot == rank.unfinished:
        rank.unfinished = NONE
        num_covered = request.length
    else:
        stop_decoding(rank, requests, growers, buckets, slot)
        num_covered = request.length - 1
        if request.joined_clock == rank.clock:  # it came with a block for its first token
            num_covered = request.length
            rank.num_pregrown -= request.phase == rank.phase
            rank.num_joined -= 1
            request.has_run = 0
            request.joined_clock = NONE
    stop_running(rank, requests, slot)
    rank.free_blocks += blocks_for(rank, num_covered)
    rank.num_preemptions += 1
    request.computed = 0
    push_front(queues[PREEMPTED], requests, slot)
