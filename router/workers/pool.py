"""What the router knows of one pool beyond its workers: its settings, and its real speed."""

from router.workers.handle import WorkerHandle
from router.workers.load import Load
from router.workers.pool_speed import PoolSpeed
from splitserve.config.deployment import WorkerGroup
from splitserve.policy.admission import PoolLoad


class PoolView:
    def __init__(self, group: WorkerGroup, replicas: int, instances_per_worker: int) -> None:
        self._instances_per_worker = instances_per_worker
        num_workers = group.pool.count * replicas
        self.speed = PoolSpeed(group, num_workers, instances_per_worker) if group.costs else None

    def load(self, instances: list[WorkerHandle]) -> PoolLoad:
        """For admission, which counts whole workers. Routing keeps their instances level."""
        loads, size = [instance.load for instance in instances], self._instances_per_worker
        if size > 1:
            loads = [sum(loads[at : at + size], Load()) for at in range(0, len(loads), size)]
        return PoolLoad(loads, self.speed.slowdown if self.speed else 1.0)
