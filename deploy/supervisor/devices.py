"""Which cores or GPUs each worker gets."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from deploy import topology
from deploy.backends import backend_of
from deploy.processes import shares_devices
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Pool
from splitserve.config.spec import Device


class Devices:
    def __init__(self, deployment: Deployment, pools: Sequence[Pool]) -> None:
        """`pools` are those of `fleet` that this machine runs. Too few of a kind are refused."""
        self._kind = backend_of(deployment).device_kind(deployment.device)
        self._planned = deployment.device
        self._most = deployment.num_devices * deployment.replicas
        self._placed: list[str] = []
        self.first_placement: list[tuple[str, ...]] = []
        if self._kind == "gpu" and pools:
            self.first_placement = topology.assign_gpus(
                pools, self._planned, may_share=shares_devices(deployment), most=self._most
            )
            self._placed = [gpu for gpus in self.first_placement for gpu in gpus]
            return
        for pool in pools:
            for _ in range(pool.count):
                self.first_placement.append(self.take(pool, self.first_placement))

    def names(self, named: Device | None = None) -> list[str]:
        """What a pool may use, if it names that kind of GPU or none. Those in use come first."""
        if self._kind is None:
            return [str(index) for index in range(self._most)]
        if self._kind == "cpu":
            return [str(core) for core in sorted(os.sched_getaffinity(0))][: self._most]
        gpus = topology.gpus_of_kind(named or self._planned)
        placed = [gpu for gpu in self._placed if gpu in gpus or not named]
        others = [] if named else topology.visible_gpus()
        return list(dict.fromkeys(placed + gpus + others))[: self._most]

    def take(self, pool: Pool, taken: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        """Devices for one more worker: free ones, or else the least shared."""
        users, names = Counter(name for each in taken for name in each), self.names(pool.device)
        free = [name for name in names if not users[name]]
        if self._kind == "gpu" and len(free) > pool.devices_per_worker > 1:
            alone = msgspec.structs.replace(pool, count=1)
            return topology.place([alone], free, topology.read_links())[0]
        return tuple(sorted(names, key=users.__getitem__)[: pool.devices_per_worker])
