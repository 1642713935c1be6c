"""The order in which workers stop and start when the layout changes. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from splitserve.config.layout import Layout, Role


class Move(NamedTuple):
    starts: bool  # or else stops
    role: Role
    tp: int


def moves(
    running: Sequence[tuple[Role, int]], target: Layout, num_devices: int, *, keep: bool = True
) -> list[Move]:
    """Turn the running workers, each a role and a size, into `target`, one at a time.

    A worker starts as soon as there are devices for it. Decode workers are put right first, and
    the last one stops only if its devices are needed. Without `keep`, every worker is replaced.
    """
    missing = [(pool.role, pool.tp) for pool in target.pools[::-1] for _ in range(pool.count)]
    surplus = []
    for worker in running:
        if keep and worker in missing:
            missing.remove(worker)
        else:
            surplus.append(worker)
    used = sum(tp for _, tp in running)
    free = max(num_devices, used, target.num_devices) - used
    order = []
    while missing or surplus:
        old_decodes = [worker for worker in surplus if worker[0] is not Role.PREFILL]
        old_prefills = [worker for worker in surplus if worker[0] is Role.PREFILL]
        # An aggregated worker of NVIDIA's cannot take a hand-off, so it goes before prefill comes.
        waits = bool(missing and missing[0][0] is Role.PREFILL and old_decodes)
        if missing and missing[0][1] <= free and not waits:
            move = Move(True, *missing.pop(0))
        else:
            victims = old_decodes + old_prefills if waits else old_prefills + old_decodes
            move = Move(False, *victims[0])
            surplus.remove(victims[0])
        free += -move.tp if move.starts else move.tp
        order.append(move)
    return order
