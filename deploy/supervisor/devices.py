"""Which cores or GPUs each worker gets."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from deploy import topology
from deploy.backends import backend_of
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout, Pool


class Devices:
    def __init__(self, deployment: Deployment, pools: Sequence[Pool]) -> None:
        """`pools` are those that this machine runs, with all their replicas."""
        kind = backend_of(deployment).device_kind(deployment.device)
        num_devices = deployment.num_devices * deployment.replicas
        self._on_gpus = kind == "gpu"
        self.first_placement: list[tuple[str, ...]] = []
        if self._on_gpus and pools:
            layout = Layout(pools[0] if len(pools) > 1 else None, pools[-1])
            self.first_placement = topology.assign_gpus(layout)
            placed = [gpu for gpus in self.first_placement for gpu in gpus]
            names = list(dict.fromkeys(placed + topology.visible_gpus()))
        elif kind is None:
            names = [str(index) for index in range(num_devices)]
        else:
            names = [str(core) for core in sorted(os.sched_getaffinity(0))]
        self.names = names[:num_devices]
        if not self._on_gpus:
            for pool in pools:
                for _ in range(pool.count):
                    self.first_placement.append(self.take(pool, self.first_placement))

    def take(self, pool: Pool, taken: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        """Devices for one more worker: free ones, or else the least shared."""
        users = Counter(name for names in taken for name in names)
        free = [name for name in self.names if not users[name]]
        if self._on_gpus and len(free) > pool.devices_per_worker > 1:
            alone = Layout(None, msgspec.structs.replace(pool, count=1))
            return topology.place(alone, free, topology.read_links())[0]
        return tuple(sorted(self.names, key=users.__getitem__)[: pool.devices_per_worker])
