"""What a target must know beyond the deployment itself."""

import msgspec

from splitserve.config.spec import Device


class Footprint(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that volumes and memory limits follow from."""

    checkpoint_gb: float
    # One GPU's memory, for each kind. On a CPU, a whole worker's weights and KV.
    device_memory_gb: dict[Device, float]


class TargetOptions(msgspec.Struct, frozen=True, kw_only=True):
    image: str  # of our own processes
    footprint: Footprint
    # The rest is for Kubernetes.
    storage_class: str | None = None
    weights_claim: str | None = None  # an existing PersistentVolumeClaim
    worker_resources: dict[str, str] = {}  # for each pod of a worker, such as RDMA devices
