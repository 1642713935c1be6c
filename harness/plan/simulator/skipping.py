"""Pass over many steps at once, where each only adds a token to the same requests.

Without this, the time to simulate long answers would grow with their length. A worker's timer is
set to the end of such a stretch. Its state is brought up to date only when the router looks at it,
and the stretch is cut short if it is sent a request.
"""

import math

from harness.plan.simulator.compiling import compiled, inlined
from harness.plan.simulator.lists import set_timer
from harness.plan.simulator.scheduling import BATCH, BUDGET, KV, take_blocks
from harness.plan.simulator.state import NONE, Record, World
from splitserve.policy import bookkeeping


@inlined
def count_steps(world: World, worker: Record, count: int, total_ms: float) -> None:
    """Of steps like the one that it has scheduled."""
    worker.num_steps += count
    if world.run[0].next_query < len(world.arrivals_ms):
        worker.num_counted_steps += count
        worker.num_counted_decodes += count * worker.num_decodes
        worker.busy_ms += total_ms
        worker.kv_full_ms += total_ms * (worker.limit == KV)
        worker.batch_full_ms += total_ms * (worker.limit == BATCH)
        worker.budget_full_ms += total_ms * (worker.limit == BUDGET)


@inlined
def begin_stretch(world: World, worker: Record) -> float:
    """Follow the decode step under way with all in which none can end or be preempted.

    Return when the last of them ends.
    """
    count = 2**31
    for index in range(worker.first_rank, worker.end_rank):
        rank = world.ranks[index]
        slot = rank.newest
        if slot != NONE:
            count = min(count, rank.free_blocks // rank.num_decoding * rank.block_size)
        while slot != NONE:
            count = min(count, world.requests[slot].end_clock - rank.clock)
            slot = world.requests[slot].older
    worker.num_skipped = count
    world.run[0].num_skipping += count > 0
    end_ms: float = worker.step_end_ms + _later_steps_ms(world, worker, count)
    return end_ms


@inlined
def catch_up(world: World, now_ms: float) -> None:
    """Have every worker in the step that is under way at this time."""
    for index in range(len(world.workers) if world.run[0].num_skipping else 0):
        worker = world.workers[index]
        if worker.num_skipped and now_ms > worker.step_end_ms:
            # `_later_steps_ms`, solved for the count.
            late_ms, growth_ms = now_ms - worker.step_end_ms, _growth_ms(world, worker)
            first_ms = worker.step_ms + growth_ms / 2
            count = 2 * late_ms / (first_ms + math.sqrt(first_ms**2 + 2 * growth_ms * late_ms))
            advance(world, index, min(math.ceil(count), worker.num_skipped))


@inlined
def interrupt(world: World, worker: Record) -> None:
    """End its stretch with the step that it has caught up to."""
    if worker.num_skipped:
        worker.num_skipped = 0
        world.run[0].num_skipping -= 1
        set_timer(world.times, world.soonest, 2 * worker.first_rank, worker.step_end_ms)


@compiled
def advance(world: World, index: int, count: int) -> None:
    """End the step under way and the next, until it is in the `count`th after that one."""
    worker = world.workers[index]
    for rank_index in range(worker.first_rank, worker.end_rank):
        rank = world.ranks[rank_index]
        if rank.num_decoding:
            num_blocks = count // rank.block_size * rank.num_decoding
            for _ in range(count % rank.block_size):
                rank.phase = 0 if rank.phase + 1 == rank.block_size else rank.phase + 1
                num_blocks += world.growers[rank_index, rank.phase]
            take_blocks(world.cache, rank, num_blocks)
            rank.clock += count
            rank.num_context_tokens += count * rank.num_decoding
    bookkeeping.generated(world.books, index, count * worker.num_decodes)
    total_ms = _later_steps_ms(world, worker, count)
    count_steps(world, worker, count, total_ms)
    worker.step_end_ms += total_ms
    worker.step_ms += count * _growth_ms(world, worker)
    worker.num_skipped -= count
    world.run[0].num_skipping -= not worker.num_skipped


@inlined
def _later_steps_ms(world: World, worker: Record, count: int) -> float:
    """A step's time is linear in its context, so these times are an arithmetic series."""
    total_ms: float = count * (worker.step_ms + (count + 1) / 2 * _growth_ms(world, worker))
    return total_ms


@inlined
def _growth_ms(world: World, worker: Record) -> float:
    growth_ms: float = worker.num_decodes * world.terms[worker.pool].context_token_ms
    return growth_ms
