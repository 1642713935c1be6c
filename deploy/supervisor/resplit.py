"""The order in which workers stop and start when the layout changes. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Device


class RunningWorker(NamedTuple):
    role: Role
    num_devices: int
    can_stay: bool  # it has the shape and the settings that the target gives its role
    device: Device | None = None  # its kind of GPU, if the target's pools name theirs


def moves(running: Sequence[RunningWorker], target: Layout, num_devices: int) -> list[Pool | int]:
    """Turn the running workers into `target`, one at a time.

    A move is a pool of the target to start a worker of, or the index of a worker to stop. A worker
    starts as soon as there are devices for it. Decode workers are put right first, and the last
    worker of a role stops only if its devices are needed.
    """
    missing = [pool for pool in target.pools[::-1] for _ in range(pool.count)]
    surplus = []
    for index, worker in enumerate(running):
        place = next((pool for pool in missing if pool.role is worker.role), None)
        if place and worker.can_stay:
            missing.remove(place)
        else:
            surplus.append(index)
    used = Counter(worker.device for worker in running for _ in range(worker.num_devices))
    wanted = Counter(pool.device for pool in target.pools for _ in range(pool.num_devices))
    # With several kinds, `num_devices` does not say which the spare ones are, so none is used.
    wanted[None] = max(wanted[None], num_devices)
    free = wanted - used
    # Workers by whether they prefill.
    present = Counter(worker.role is Role.PREFILL for worker in running)
    num_wanted_prefills = target.prefill.count if target.prefill else 0
    order: list[Pool | int] = []
    while missing or surplus:
        old_decodes = [index for index in surplus if running[index].role is not Role.PREFILL]
        old_prefills = [index for index in surplus if running[index].role is Role.PREFILL]
        # An aggregated worker of NVIDIA's cannot take a hand-off, so it goes before prefill comes.
        waits = bool(missing and missing[0].role is Role.PREFILL and old_decodes)
        if missing and missing[0].devices_per_worker <= free[missing[0].device] and not waits:
            free[missing[0].device] -= missing[0].devices_per_worker
            present[missing[0].role is Role.PREFILL] += 1
            order.append(missing.pop(0))
            continue
        spares_decode = present[True] > num_wanted_prefills or present[False] == 1
        prefill_first = spares_decode and not waits
        victims = old_prefills + old_decodes if prefill_first else old_decodes + old_prefills
        if missing and not waits:
            victims = [index for index in victims if running[index].device == missing[0].device]
        victim = victims[0]
        free[running[victim].device] += running[victim].num_devices
        present[running[victim].role is Role.PREFILL] -= 1
        surplus.remove(victim)
        order.append(victim)
    return order
