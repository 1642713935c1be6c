"""Which machines a worker runs on, and how its GPUs are spread over them."""

from deploy.backends import backend_of
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.spec import Device

# NVIDIA's GPU Feature Discovery, a part of its GPU Operator, labels each node with the name that
# nvidia-smi prints. These are the variants that the plans are of: an H100 PCIe is slower.
PRODUCT_LABEL = "nvidia.com/gpu.product"
GPU_PRODUCTS: dict[Device, tuple[str, ...]] = {
    "rtx-pro-6000": ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition",),
    "l40s": ("NVIDIA-L40S",),
    "a100": ("NVIDIA-A100-SXM4-80GB",),
    "h100": ("NVIDIA-H100-80GB-HBM3",),
    "h200": ("NVIDIA-H200",),
    "b200": ("NVIDIA-B200",),
    "b300": ("NVIDIA-B300-SXM6-AC", "NVIDIA-B300-SXM6-PC"),
    "gb200": ("NVIDIA-GB200",),
    "gb300": ("NVIDIA-GB300",),
}


def uses_gpus(deployment: Deployment) -> bool:
    return backend_of(deployment).device_kind(deployment.device) == "gpu"


def num_machines(deployment: Deployment, group: WorkerGroup) -> int:
    """That one worker spans. An emulated one is a single process, whatever its shape."""
    return deployment.shape(group).num_machines if uses_gpus(deployment) else 1


def devices_per_machine(deployment: Deployment, group: WorkerGroup) -> int:
    return group.pool.devices_per_worker // num_machines(deployment, group)


def spanning_groups(deployment: Deployment) -> list[WorkerGroup]:
    return [group for group in deployment.groups if num_machines(deployment, group) > 1]
