"""The order in which workers stop and start when the layout changes. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from splitserve.config.layout import Layout, Pool, Role


class RunningWorker(NamedTuple):
    role: Role
    num_devices: int
    can_stay: bool  # it has the shape and the settings that the target gives its role


def moves(running: Sequence[RunningWorker], target: Layout, num_devices: int) -> list[Pool | int]:
    """Turn the running workers into `target`, one at a time.

    A move is a pool of the target to start a worker of, or the index of a worker to stop. A worker
    starts as soon as there are devices for it. Decode workers are put right first, and the last
    one stops only if its devices are needed.
    """
    missing = [pool for pool in target.pools[::-1] for _ in range(pool.count)]
    surplus = []
    for index, worker in enumerate(running):
        place = next((pool for pool in missing if pool.role is worker.role), None)
        if place and worker.can_stay:
            missing.remove(place)
        else:
            surplus.append(index)
    used = sum(worker.num_devices for worker in running)
    free = max(num_devices, used, target.num_devices) - used
    order: list[Pool | int] = []
    while missing or surplus:
        old_decodes = [index for index in surplus if running[index].role is not Role.PREFILL]
        old_prefills = [index for index in surplus if running[index].role is Role.PREFILL]
        # An aggregated worker of NVIDIA's cannot take a hand-off, so it goes before prefill comes.
        waits = bool(missing and missing[0].role is Role.PREFILL and old_decodes)
        if missing and missing[0].devices_per_worker <= free and not waits:
            free -= missing[0].devices_per_worker
            order.append(missing.pop(0))
        else:
            victim = (old_decodes + old_prefills if waits else old_prefills + old_decodes)[0]
            free += running[victim].num_devices
            surplus.remove(victim)
            order.append(victim)
    return order
