"""The cores and memory that a container reserves, and the most that it may take."""

import math

import msgspec

from deploy.backends import backend_of, shares_virtual_memory
from deploy.processes import Process
from deploy.targets.machines import devices_per_machine
from deploy.targets.options import Footprint
from splitserve.config.deployment import Deployment


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    cores: int
    max_cores: int
    memory_gib: int
    max_memory_gib: int  # shared memory counts toward it
    shared_memory_gib: int = 1


# For a process that holds no model. Its limit is high because tokenizing comes in bursts.
LIGHT = Resources(cores=1, max_cores=8, memory_gib=2, max_memory_gib=8)
_RUNTIME_GIB = 4  # what a worker on a CPU takes beside its weights and KV


def resources_of(process: Process, deployment: Deployment, footprint: Footprint) -> Resources:
    kind = backend_of(deployment).device_kind(deployment.device)
    if process.group is None or kind is None:
        return LIGHT
    count = devices_per_machine(deployment, process.group)
    device_gib = gib(footprint.device_memory_gb[deployment.device_of(process.group)])
    if kind == "cpu":
        memory_gib = device_gib + _RUNTIME_GIB
        return Resources(
            cores=count, max_cores=count, memory_gib=memory_gib, max_memory_gib=2 * memory_gib
        )
    # The reservation fits a machine with 4 cores and 32 GiB for each GPU, unless the engine pins a
    # copy of its KV pool. The limit lets any engine stage all of a GPU's weights in host memory.
    pinned_gib = device_gib if shares_virtual_memory(deployment, process.group) else 0
    host_gib = gib(process.group.engine.host_cache_gb)  # which vLLM keeps in shared memory
    return Resources(
        cores=3 * count,
        max_cores=16 * count,
        memory_gib=(24 + (host_gib or pinned_gib)) * count,
        max_memory_gib=(40 + device_gib + host_gib) * count,
        shared_memory_gib=(16 + host_gib) * count,
    )


def gib(gb: float) -> int:
    return math.ceil(gb * 1e9 / 2**30)
