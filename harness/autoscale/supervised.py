"""Autoscaling under `serve`: the supervisor's workers, within this machine's devices."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator

from msgspec import structs

from deploy import topology
from deploy.backends import backend_of
from deploy.launch import Running
from harness.autoscale.capacity import Capacity
from harness.autoscale.controller import follow, reading_of
from harness.autoscale.policy import Reading
from harness.autoscale.settings import Counts
from harness.gpus import device_count
from splitserve.config.deployment import Deployment
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.host import num_usable_cores


def most_devices(spec: Spec) -> int:
    """What the user gave, or else all that the machine has. A rehearsal has no real ones."""
    kind = backend_of(spec).device_kind(spec.device)
    if kind is None or (spec.devices and spec.oversubscribe):
        return spec.devices or max(device_count(spec), device_count(Spec(device=spec.device)))
    present = num_usable_cores()
    if kind == "gpu":
        present = len(topology.gpus_of_kind(spec.device) or topology.visible_gpus())
    if spec.devices and spec.devices > present > 0:
        raise BadInput(f"--devices {spec.devices}: this machine has {present} for autoscaling")
    return spec.devices or present or device_count(spec)  # with none, the machine's check says so


class SupervisedFleet:
    def __init__(self, running: Running, deployment: Deployment) -> None:
        self._running, self._deployment = running, deployment

    def read(self) -> tuple[Reading, Hashable]:
        status = self._running.status()
        asked = Counts.of(self._deployment.layout)
        return reading_of(status.router, asked), status.processes

    def scale(self, counts: Counts) -> None:
        target = structs.replace(self._deployment, groups=counts.on(self._deployment.groups))
        self._running.rescale(target)
        self._deployment = target


@contextlib.contextmanager
def autoscaled(
    running: Running, deployment: Deployment, capacity: Capacity, say: Callable[[str], None]
) -> Iterator[None]:
    """If its thread should die, the deployment goes on as it is."""
    stop = threading.Event()
    arguments = (capacity, SupervisedFleet(running, deployment), say, stop)
    threading.Thread(target=follow, args=arguments, name="autoscaler", daemon=True).start()
    try:
        yield
    finally:
        stop.set()
