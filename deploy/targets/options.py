"""What a target must know beyond the deployment itself."""

import msgspec

from deploy.targets.pod_fields import Selector, Template
from splitserve.config.spec import Device


class Footprint(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that volumes and memory limits follow from."""

    checkpoint_gb: float
    # One GPU's memory, for each kind. On a CPU, a whole worker's weights and KV.
    device_memory_gb: dict[Device, float]


class Cluster(msgspec.Struct, frozen=True, kw_only=True):
    """What only Kubernetes takes."""

    storage_class: str | None = None
    weights_claim: str | None = None  # an existing PersistentVolumeClaim
    worker_resources: dict[str, str] = {}  # for each pod of a worker, such as RDMA devices
    tolerations: list[dict[str, str]] = []  # of the workers
    image_pull_secrets: list[str] = []
    monitoring_namespace: str = "monitoring"
    pod_fields: dict[Selector, Template] = {}


class TargetOptions(msgspec.Struct, frozen=True, kw_only=True):
    image: str  # of our own processes
    footprint: Footprint
    cluster: Cluster = msgspec.field(default_factory=Cluster)
    autoscaling: str | None = None  # the autoscaler's settings, as it reads them
