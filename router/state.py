"""What all of a router's requests share."""

from router.counters import RouterCounters
from router.dispatch.client import QueueClient
from router.dispatch.driver import Driver
from router.dispatch.prefix_index import PrefixIndex
from router.handoff import handoff_for
from router.workers.pool_speed import PoolSpeed
from router.workers.registry import WorkerRegistry
from router.workers.transfer_watch import TransferWatch
from splitserve.config.deployment import Deployment
from splitserve.runtime.child import BackgroundTasks


class RouterState:
    def __init__(self, deployment: Deployment) -> None:
        self.handoff = handoff_for(deployment.backend)
        self.workers = WorkerRegistry(deployment, has_heartbeat=self.handoff.has_heartbeat)
        self.prefixes = PrefixIndex(deployment, self.workers)
        self.driver = Driver(deployment, self.handoff, self.workers)
        self.queue = QueueClient(self.driver)
        self.in_flight = 0
        self.idle_arrival: str | None = None  # the last HTTP request that found nothing in flight
        self.counters = RouterCounters()
        self.background = BackgroundTasks()
        self.adopt(deployment)

    def adopt(self, deployment: Deployment) -> None:
        """Take a new layout. Requests under way follow it from their next attempt."""
        self.deployment = deployment
        self.has_prefill_pool = deployment.layout.prefill is not None
        self.max_seq_len = deployment.max_seq_len
        self.streams_first_token = (
            self.handoff.keeps_first_token and not deployment.groups[-1].holds_first_token
        )
        self.transfers = TransferWatch()
        self.driver.adopt(deployment)

    def speed(self, pool: int) -> PoolSpeed | None:
        """Only the router that dispatches knows a worker's whole load, and so can time it."""
        return self.driver.speeds[pool] if self.queue.is_own else None
