"""What all of a router's requests share."""

from router.counters import RouterCounters
from router.handoff import handoff_for
from router.workers.pool import PoolView
from router.workers.prefix_index import PrefixIndex
from router.workers.registry import WorkerRegistry
from router.workers.selector import WorkerSelector
from router.workers.shared_load import SharedLoad
from router.workers.transfer_watch import TransferWatch
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.policy.admission import Admission
from splitserve.runtime.child import BackgroundTasks


class RouterState:
    def __init__(self, deployment: Deployment) -> None:
        self.handoff = handoff_for(deployment.backend)
        self.workers = WorkerRegistry(deployment, has_heartbeat=self.handoff.has_heartbeat)
        self.shared_load = SharedLoad(self.workers)
        self.prefixes = PrefixIndex(deployment, self.workers)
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
        self.selector = WorkerSelector(deployment)
        self.admission = Admission(deployment)
        self.prefill_pool = self._view(deployment.groups[0])
        self.decode_pool = self._view(deployment.groups[-1])

    def _view(self, group: WorkerGroup) -> PoolView:
        instances = self.handoff.instances_per_worker(self.deployment.shape(group))
        return PoolView(group, self.deployment.replicas, instances)
