"""`splitserve.engine.scheduler`'s decisions, at a cost that does not grow with the batch.

Decoding requests are never visited one by one. `growers[phase]` counts those that need a new block
at that phase, and `buckets[step % NUM_BUCKETS]` lists those that end at that step.
"""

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
    compiled,
    pop,
    push,
    push_front,
    start_running,
    stop_running,
)

# What kept a request waiting.
NOTHING, KV, BATCH, BUDGET = range(4)


@compiled
def blocks_for(worker: Record, num_tokens: int) -> int:
    count: int = (num_tokens + worker.block_size - 1) // worker.block_size
    return count


@compiled
def start_decoding(
    worker: Record, requests: Array, growers: Array, buckets: Array, slot: int
) -> None:
    request = requests[slot]
    request.offset = request.length - worker.step
    request.phase = (worker.phase + 1 - request.length) % worker.block_size
    request.end_step = worker.step + request.prompt + request.output - request.length - 1
    growers[request.phase] += 1
    request.next = buckets[request.end_step % NUM_BUCKETS]
    buckets[request.end_step % NUM_BUCKETS] = slot
    worker.num_decoding += 1
    worker.num_context_tokens += request.length


@compiled
def take_ended(worker: Record, requests: Array, buckets: Array, step: int, only: int) -> int:
    """Unlink and return a request that ends at `step` (`only` that one, if given), or NONE."""
    before, slot = NONE, buckets[step % NUM_BUCKETS]
    while slot != NONE and (requests[slot].end_step != step if only == NONE else slot != only):
        before, slot = slot, requests[slot].next
    if slot != NONE:
        if before == NONE:
            buckets[step % NUM_BUCKETS] = requests[slot].next
        else:
            requests[before].next = requests[slot].next
        requests[slot].length = requests[slot].offset + worker.step
        worker.num_decoding -= 1
        worker.num_context_tokens -= requests[slot].length
    found: int = slot
    return found


@compiled
def schedule(
    worker: Record, requests: Array, queues: Array, growers: Array, buckets: Array, now_ms: float
) -> int:
    """Fill the worker's next step, and return what kept a request out of it."""
    worker.num_prefill_tokens = worker.num_extra_decodes = worker.num_extra_context = 0
    worker.num_prefill_pairs = 0.0
    preempted = False
    while growers[worker.phase] - worker.num_pregrown > worker.free_blocks:
        _preempt_newest(worker, requests, queues, growers, buckets)
        preempted = True
    worker.free_blocks -= growers[worker.phase] - worker.num_pregrown
    worker.num_pregrown = 0

    budget = worker.max_num_tokens - worker.num_decoding
    if worker.unfinished != NONE:
        budget -= _take_chunk(worker, requests, queues, worker.unfinished, budget, now_ms)
    if preempted:
        return KV
    for kind in range(PREEMPTED, WAITING + 1):
        while queues[kind].head != NONE:
            num_blocks = blocks_for(worker, requests[queues[kind].head].length)
            if num_blocks > worker.free_blocks:
                return KV
            if worker.num_admitted >= worker.max_batch_size:
                return BATCH
            if budget == 0 and kind != INBOUND:
                return BUDGET
            slot = pop(queues[kind], requests)
            worker.free_blocks -= num_blocks
            worker.num_admitted += 1
            if kind == INBOUND:
                push(queues[PULLING], requests, slot)
            else:
                start_running(worker, requests, slot)
                budget -= _take_chunk(worker, requests, queues, slot, budget, now_ms)
    return NOTHING if worker.unfinished == NONE else BUDGET


@compiled
def _take_chunk(
    worker: Record, requests: Array, queues: Array, slot: int, budget: int, now_ms: float
) -> int:
    request = requests[slot]
    count: int = min(budget, request.length - request.computed)
    samples = request.computed + count == request.length
    if count == 1 and samples and request.length > request.prompt:
        worker.num_extra_decodes += 1
        worker.num_extra_context += request.length
    else:
        worker.num_prefill_tokens += count
        worker.num_prefill_pairs += count * (request.computed + count / 2)
    request.computed += count
    if not request.has_run:
        request.has_run = 1
        worker.num_new_requests += 1
        if request.length == request.prompt:
            worker.queue_ms += now_ms - request.arrived_ms
    worker.unfinished = NONE if samples else slot
    if samples:
        push(queues[SAMPLING], requests, slot)
    return count


@compiled
def _preempt_newest(
    worker: Record, requests: Array, queues: Array, growers: Array, buckets: Array
) -> None:
    slot = worker.newest
    request = requests[slot]
    if slot == worker.unfinished:
        worker.unfinished = NONE
        num_covered = request.length
    else:
        take_ended(worker, requests, buckets, request.end_step, slot)
        growers[request.phase] -= 1
        num_covered = request.length - 1
        if request.handed_step == worker.step:  # it came with a block for its first token
            num_covered = request.length
            worker.num_pregrown -= request.phase == worker.phase
            worker.num_new_requests -= 1
            request.has_run = 0
            request.handed_step = NONE
    stop_running(worker, requests, slot)
    worker.free_blocks += blocks_for(worker, num_covered)
    worker.num_preemptions += 1
    request.computed = 0
    push_front(queues[PREEMPTED], requests, slot)


@compiled
def join_pulled(worker: Record, requests: Array, growers: Array, buckets: Array, slot: int) -> None:
    """A hand-off whose KV has arrived joins the next step."""
    request = requests[slot]
    start_running(worker, requests, slot)
    start_decoding(worker, requests, growers, buckets, slot)
    request.handed_step = worker.step
    request.has_run = 1
    worker.num_new_requests += 1
    worker.num_pregrown += request.phase == worker.phase
