"""The event loop: arrivals, steps and pulls, on one clock in milliseconds."""

from collections.abc import Callable

import numpy as np

from harness.plan.simulator.compiling import entry_point, sources_digest
from harness.plan.simulator.router import arrive
from harness.plan.simulator.state import World
from harness.plan.simulator.worker import end_pull, end_step, start_step


def _event_loop(sources: str) -> Callable[[World], None]:
    def run_events(world: World) -> None:
        """Serve every query, or stop once too many are late."""
        assert sources  # numba keys its cache on this
        run, now_ms = world.run[0], 0.0
        while max(run.num_late_ttft, run.num_late_tpot) <= run.max_late:
            timer = world.soonest[1]
            in_flight = run.num_slots - run.num_free_slots
            has_next = run.next_query < len(world.arrivals_ms) and in_flight < run.max_in_flight
            if has_next and world.arrivals_ms[run.next_query] < world.times[timer]:
                now_ms = max(now_ms, world.arrivals_ms[run.next_query])
                arrive(world, now_ms)
            elif world.times[timer] == np.inf:
                assert not in_flight, "a request can never be scheduled"
                return
            else:
                now_ms = world.times[timer]
                if timer & 1:
                    end_pull(world, timer >> 1, now_ms)
                else:
                    end_step(world, world.ranks[timer >> 1].worker, now_ms)
            while run.num_woken:
                run.num_woken -= 1
                index = world.woken[run.num_woken]
                world.workers[index].is_woken = False
                start_step(world, index, now_ms)

    return entry_point(run_events)


run_events = _event_loop(sources_digest())
