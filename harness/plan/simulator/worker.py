"""A worker's part: the start and the end of its steps, and of its pulls."""

import numpy as np

from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import pop, push, set_timer, stop_running
from harness.plan.simulator.router import finish, hand_off, stop_expecting, wake
from harness.plan.simulator.scheduling import (
    NOTHING,
    give_back,
    join_pulled,
    next_ended,
    publish,
    schedule,
    start_decoding,
    stop_decoding,
)
from harness.plan.simulator.skipping import advance, begin_stretch, count_steps
from harness.plan.simulator.state import (
    INBOUND,
    LOADED,
    NONE,
    PULLED,
    PULLING,
    SAMPLED,
    SAMPLING,
    UNNOTICED,
    Array,
    Cache,
    Record,
    World,
)
from splitserve.policy import bookkeeping
from splitserve.policy.speculation import step_gain
from splitserve.policy.step_costs import step_time_ms


@inlined
def start_step(world: World, index: int, now_ms: float) -> None:
    worker = world.workers[index]
    worker.limit = _schedule_ranks(world, worker, now_ms)
    num_prefill = num_decodes = num_context = num_new = most_on_a_rank = 0
    num_pairs = 0.0
    for rank_index in range(worker.first_rank, worker.end_rank):
        rank = world.ranks[rank_index]
        num_prefill += rank.num_chunk_tokens - rank.num_extra_decodes
        most_on_a_rank = max(most_on_a_rank, rank.num_chunk_tokens)
        num_pairs += rank.num_prefill_pairs
        num_decodes += rank.num_extra_decodes + (rank.num_decoding if rank.gain else 0)
        num_context += rank.num_extra_context + (rank.num_context_tokens if rank.gain else 0)
        num_new += rank.num_new_requests
        if world.queues[rank_index, PULLING].head != NONE:
            worker.num_quiet_steps = 0
            if world.times[2 * rank_index + 1] == np.inf:
                _start_pull(world, rank_index, now_ms)
    worker.is_stepping = num_prefill + num_decodes > 0
    end_ms = np.inf
    if worker.is_stepping:
        num_fed = num_prefill + num_decodes * world.ranks[worker.first_rank].tokens_fed
        step_ms = step_time_ms(
            world.terms[worker.pool],
            world.dense_ms[worker.pool, num_fed],
            1.0 if num_prefill else 0.0,
            float(num_prefill),
            num_pairs,
            float(num_decodes),
            float(num_context),
            float(num_new),
            float(most_on_a_rank),
        )
        worker.num_decodes, worker.step_ms = num_decodes, step_ms
        worker.step_end_ms = end_ms = now_ms + step_ms
        worker.num_prefill_tokens += num_prefill
        count_steps(world, worker, 1, step_ms)
        worker.num_quiet_steps = 0 if most_on_a_rank + num_new else worker.num_quiet_steps + 1
        # A stretch visits every request, so it waits until it is likely to pay.
        if worker.num_quiet_steps > 1 + num_decodes // 8 and worker.tokens_per_step == 1:
            worker.num_quiet_steps = 0
            end_ms = begin_stretch(world, worker)
    set_timer(world.times, world.soonest, 2 * worker.first_rank, end_ms)


@inlined
def _schedule_ranks(world: World, worker: Record, now_ms: float) -> int:
    """As `WorkerScheduler.schedule`. Return what kept a request waiting."""
    requests, gain = world.requests, 1
    if worker.tokens_per_step > 1:
        gain = step_gain(worker.num_steps, worker.tokens_per_step)
    while True:
        limit, has_work, has_changed = NOTHING, False, False
        for index in range(worker.first_rank, worker.end_rank):
            rank, queues = world.ranks[index], world.queues[index]
            growers, buckets = world.growers[index], world.buckets[index]
            while queues[PULLED].head != NONE:
                slot = pop(queues[PULLED], requests)
                join_pulled(rank, requests, growers, buckets, slot)
                publish(world.cache, rank, requests[slot], requests[slot].prompt)
                stop_expecting(world, rank.worker, requests[slot])
            num_preemptions = rank.num_preemptions
            limit = max(limit, schedule(world, index, gain, now_ms))
            has_work |= rank.gain + rank.num_chunk_tokens > 0
            has_changed |= rank.num_preemptions > num_preemptions
            while queues[UNNOTICED].head != NONE:
                push(queues[INBOUND], requests, pop(queues[UNNOTICED], requests))
                has_changed = True
        if has_changed:
            worker.num_quiet_steps = 0
        if has_work or not has_changed:
            return limit


@inlined
def end_step(world: World, index: int, now_ms: float) -> None:
    """Record the step's tokens: the decodes', those that prefill chunks sampled, then drafts."""
    worker, requests = world.workers[index], world.requests
    if worker.num_skipped:
        advance(world, index, worker.num_skipped)
    for rank_index in range(worker.first_rank, worker.end_rank):
        rank, queues = world.ranks[rank_index], world.queues[rank_index]
        if rank.gain and rank.num_joined:
            if world.run[0].resamples_first_token:
                _answer_joined(rank, requests, now_ms)
            rank.num_joined = 0
        if rank.caches and rank.num_chunk_tokens:
            _publish_chunks(world.cache, rank, requests, queues[SAMPLING].head)
        for turn in range(max(rank.gain, 1)):
            if rank.gain:
                _end_decodes(world, index, rank_index, rank.gain - 1 - turn, now_ms)
            while queues[SAMPLING].head != NONE:
                _end_prefill(world, index, rank_index, pop(queues[SAMPLING], requests), now_ms)
        while queues[SAMPLED].head != NONE:
            growers, buckets = world.growers[rank_index], world.buckets[rank_index]
            start_decoding(rank, requests, growers, buckets, pop(queues[SAMPLED], requests))
    worker.is_stepping = False
    wake(world, index)


@compiled
def _publish_chunks(cache: Cache, rank: Record, requests: Array, slot: int) -> None:
    """Of the prompts that the step finished, from `slot` on, and of the one that it did not."""
    while slot != NONE:
        publish(cache, rank, requests[slot], requests[slot].computed)
        slot = requests[slot].next
    if rank.unfinished != NONE:
        publish(cache, rank, requests[rank.unfinished], requests[rank.unfinished].computed)


@inlined
def _end_decodes(world: World, index: int, rank_index: int, num_left: int, now_ms: float) -> None:
    """Each decode gains a token. The step has `num_left` more for those that go on."""
    rank, requests, buckets = world.ranks[rank_index], world.requests, world.buckets[rank_index]
    rank.num_context_tokens += rank.num_decoding
    bookkeeping.generated(world.books, index, rank.num_decoding)
    rank.clock += 1
    rank.phase = 0 if rank.phase + 1 == rank.block_size else rank.phase + 1
    while True:
        slot = next_ended(rank, requests, buckets)
        if slot == NONE:
            break
        stop_decoding(rank, requests, world.growers[rank_index], buckets, slot)
        # It has blocks for the step's drafts past its answer's end, too.
        _retire(world, index, rank, slot, requests[slot].length - 1 + num_left, now_ms)


@inlined
def _end_prefill(world: World, index: int, rank_index: int, slot: int, now_ms: float) -> None:
    worker, rank, request = world.workers[index], world.ranks[rank_index], world.requests[slot]
    request.first_token_ms = min(request.first_token_ms, now_ms)
    if request.length == request.prompt:
        request.prefilled_ms = now_ms
        worker.prefill_ms += now_ms - request.sent_ms
        bookkeeping.prefilled(world.books, slot, now_ms)
        stop_expecting(world, index, request)
    request.length += 1
    if not worker.only_prefills:
        bookkeeping.generated(world.books, index, 1)
    if request.length == request.final_length:
        _retire(world, index, rank, slot, request.length - 1, now_ms)
    elif worker.only_prefills:
        stop_running(rank, world.requests, slot)
        rank.num_requests -= 1
        hand_off(world, rank_index, slot)
    else:
        push(world.queues[rank_index, SAMPLED], world.requests, slot)


@compiled
def _answer_joined(rank: Record, requests: Array, now_ms: float) -> None:
    """Hand-offs that have had their first step here have their first token."""
    slot, num_left = rank.newest, rank.num_joined
    while num_left:
        if requests[slot].joined_clock == rank.clock:
            requests[slot].first_token_ms = now_ms
            num_left -= 1
        slot = requests[slot].older


@inlined
def _retire(
    world: World, index: int, rank: Record, slot: int, num_covered: int, now_ms: float
) -> None:
    """The request has ended, with blocks for `num_covered` tokens."""
    worker, request = world.workers[index], world.requests[slot]
    stop_running(rank, world.requests, slot)
    rank.num_requests -= 1
    publish(world.cache, rank, request, request.length - 1)
    give_back(world.cache, rank, request.query, request.held, num_covered)
    worker.num_quiet_steps = 0
    finish(world, slot, now_ms)


@inlined
def _start_pull(world: World, rank_index: int, now_ms: float) -> None:
    """A rank pulls one request's KV at a time, from another worker or from host memory."""
    slot, end_ms = world.queues[rank_index, PULLING].head, np.inf
    if slot != NONE:
        terms = world.terms[world.workers[world.ranks[rank_index].worker].pool]
        num_tokens = world.requests[slot].num_pulled
        if world.requests[slot].source == NONE:
            end_ms = now_ms + num_tokens * terms.host_token_ms
        else:
            end_ms = now_ms + (terms.transfer_base_ms + num_tokens * terms.transfer_token_ms)
    set_timer(world.times, world.soonest, 2 * rank_index + 1, end_ms)


@inlined
def end_pull(world: World, rank_index: int, now_ms: float) -> None:
    slot = pop(world.queues[rank_index, PULLING], world.requests)
    request: Record = world.requests[slot]
    index = world.ranks[rank_index].worker
    _start_pull(world, rank_index, now_ms)
    if request.source == NONE:
        push(world.queues[rank_index, LOADED], world.requests, slot)
    else:
        push(world.queues[rank_index, PULLED], world.requests, slot)
        world.workers[index].handoff_ms += now_ms - request.prefilled_ms
        if not world.run[0].resamples_first_token:
            request.first_token_ms = min(request.first_token_ms, now_ms)
        source = world.ranks[request.source]
        give_back(world.cache, source, request.query, request.leased, request.prompt)
        wake(world, source.worker)
    wake(world, index)
