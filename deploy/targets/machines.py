"""How a worker's GPUs are spread over machines."""

from deploy.backends import backend_of
from splitserve.config.deployment import Deployment, WorkerGroup


def uses_gpus(deployment: Deployment) -> bool:
    return backend_of(deployment).device_kind(deployment.device) == "gpu"


def num_machines(deployment: Deployment, group: WorkerGroup) -> int:
    """That one worker spans. An emulated one is a single process, whatever its shape."""
    return deployment.shape(group).num_machines if uses_gpus(deployment) else 1


def devices_per_machine(deployment: Deployment, group: WorkerGroup) -> int:
    return group.pool.devices_per_worker // num_machines(deployment, group)


def spanning_groups(deployment: Deployment) -> list[WorkerGroup]:
    return [group for group in deployment.groups if num_machines(deployment, group) > 1]
