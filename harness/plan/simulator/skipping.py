"""Pass over many steps at once, where each only adds a token to the same requests.

Without this, the time to simulate long answers would grow with their length.
"""

from harness.plan.simulator.compiling import compiled
from harness.plan.simulator.scheduling import take_blocks
from harness.plan.simulator.state import NONE, World
from harness.plan.simulator.turns import next_arrival_ms
from splitserve.policy import bookkeeping
from splitserve.policy.step_costs import step_time_ms


@compiled
def skip_quiet_steps(world: World, index: int, now_ms: float, step_ms: float) -> tuple[int, float]:
    """Extend the decode step that has just been scheduled. Return the steps, and their time.

    Whole blocks' worth of steps are skipped, in which no request ends or is preempted and nothing
    is routed. The worker's state is then that of the step after them, which is left running.
    """
    worker = world.workers[index]
    rank = world.ranks[worker.first_rank]
    if worker.end_rank > worker.first_rank + 1 or worker.tokens_per_step > 1:
        return 1, step_ms
    free_ms, size = _next_routing_ms(world, now_ms) - now_ms, rank.block_size
    if free_ms < size * step_ms:
        return 1, step_ms
    count, slot = rank.free_blocks // rank.num_decoding * size, rank.newest
    while slot != NONE:
        count = min(count, world.requests[slot].end_clock - rank.clock)
        slot = world.requests[slot].older
    count = int(min(count, free_ms / step_ms))
    count = int(min(count, free_ms / _later_step_ms(world, index, count)))
    count -= count % size
    # A step's time is linear in its context, so these times are an arithmetic series.
    total_ms = (count + 1) * (step_ms + _later_step_ms(world, index, count)) / 2
    rank.clock += count
    take_blocks(world.cache, rank, count // size * rank.num_decoding)
    rank.num_context_tokens += count * rank.num_decoding
    bookkeeping.generated(world.books, index, count * rank.num_decoding)
    return count + 1, total_ms


@compiled
def _later_step_ms(world: World, index: int, num_steps: int) -> float:
    worker = world.workers[index]
    rank = world.ranks[worker.first_rank]
    dense_ms = world.dense_ms[worker.pool, rank.num_decoding * rank.tokens_fed]
    num_context = float(rank.num_context_tokens + num_steps * rank.num_decoding)
    terms, batch = world.terms[worker.pool], float(rank.num_decoding)
    step_ms: float = step_time_ms(terms, dense_ms, 0.0, 0.0, 0.0, batch, num_context, 0.0, 0.0)
    return step_ms


@compiled
def _next_routing_ms(world: World, now_ms: float) -> float:
    """A time before which no request arrives and none is handed off."""
    run = world.run[0]
    if world.books.state[0].num_waiting:
        return now_ms
    follows_answers = run.is_closed_loop and run.next_query < len(world.arrivals_ms)
    if follows_answers and len(world.workers) > run.num_prefill + 1:
        return now_ms  # another worker may end a request at any moment
    soonest_ms = next_arrival_ms(world)
    for index in range(run.num_prefill):
        if world.books.workers[index].num_prompts:
            worker = world.workers[index]
            end_ms = world.times[2 * worker.first_rank] if worker.is_stepping else now_ms
            soonest_ms = min(soonest_ms, end_ms)
    return soonest_ms
