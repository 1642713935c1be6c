"""One file for each engine: its workers' command, environment and settings, and what it can do."""

from deploy.backends.backend import DYNAMO_VERSION, Address, Backend, has_mixed_caches
from deploy.backends.embedded import Embedded
from deploy.backends.emulated import Emulated
from deploy.backends.sglang import Sglang
from deploy.backends.trtllm import Trtllm
from deploy.backends.vllm import Vllm
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.spec import BackendName, Spec

__all__ = [
    "BACKENDS",
    "DYNAMO_VERSION",
    "Address",
    "Backend",
    "backend_of",
    "shares_virtual_memory",
]

BACKENDS: dict[BackendName, Backend] = {
    backend.name: backend for backend in (Trtllm(), Vllm(), Sglang(), Embedded(), Emulated())
}


def backend_of(source: Spec | Deployment) -> Backend:
    return BACKENDS[source.resolved_backend if isinstance(source, Spec) else source.backend]


def shares_virtual_memory(deployment: Deployment, group: WorkerGroup) -> bool:
    return backend_of(deployment).shares_virtual_memory(
        group.engine.extra,
        is_planned=group.costs is not None,
        has_mixed_caches=has_mixed_caches(deployment.has_sliding_window, deployment.traits),
    )
