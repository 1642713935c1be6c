"""The event loop: arrivals, the dispatcher's turns, steps and pulls, on one clock in ms."""

import numpy as np

from harness.plan.simulator.compiling import entry_point
from harness.plan.simulator.router import arrive, dispatch
from harness.plan.simulator.state import World
from harness.plan.simulator.turns import next_arrival_ms
from harness.plan.simulator.worker import end_pull, end_step, start_step


@entry_point
def run_events(world: World) -> None:
    """Serve every query, or stop once too many are late."""
    run, now_ms = world.run[0], 0.0
    while max(run.num_late_ttft, run.num_late_tpot) <= run.max_late:
        timer, wake_ms = world.soonest[1], world.books.state[0].wake_ms
        in_flight = run.num_slots - run.num_free_slots
        arrival_ms = next_arrival_ms(world) if in_flight < run.max_in_flight else np.inf
        soonest_ms = min(wake_ms, arrival_ms, world.times[timer])
        if soonest_ms == np.inf:
            assert not in_flight, "a request can never be scheduled"
            return
        now_ms = max(now_ms, soonest_ms)
        if wake_ms == soonest_ms:
            dispatch(world, now_ms)
        elif arrival_ms < world.times[timer]:
            arrive(world, now_ms)
        elif timer & 1:
            end_pull(world, timer >> 1, now_ms)
        else:
            end_step(world, world.ranks[timer >> 1].worker, now_ms)
        while run.num_woken:
            run.num_woken -= 1
            index = world.woken[run.num_woken]
            world.workers[index].is_woken = False
            start_step(world, index, now_ms)
