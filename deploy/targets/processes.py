"""The processes of a deployment and the files that they read, the same for every target."""

from typing import Literal

import msgspec

from deploy.backends import trtllm
from deploy.proxy import proxy_arguments
from splitserve.config.deployment import Deployment, Network, WorkerGroup
from splitserve.config.layout import Role
from splitserve.files import to_json
from splitserve.runtime.dynamo_settings import is_loopback

DEPLOYMENT_FILE = "deployment.json"


class Process(msgspec.Struct, frozen=True):
    name: str
    arguments: list[str]  # what follows `python`
    # Whose environment it needs: ours, or NVIDIA's with TensorRT-LLM.
    runs_in: Literal["splitserve", "nvidia"] = "splitserve"
    group: WorkerGroup | None = None  # None unless it is a worker


def config_files(deployment: Deployment) -> dict[str, str]:
    files = {DEPLOYMENT_FILE: to_json(deployment)}
    if deployment.backend == "trtllm":
        for group in deployment.groups:
            files[trtllm.engine_file_name(group)] = trtllm.engine_yaml(deployment, group)
    return files


def pools(deployment: Deployment, config_dir: str) -> list[Process]:
    """One process for each pool, to be run as many times as the pool has workers."""
    return [_worker(deployment, group, config_dir) for group in deployment.groups]


def workers(deployment: Deployment, config_dir: str) -> list[Process]:
    """Every worker, prefill first: the order in which devices are assigned."""
    return [
        msgspec.structs.replace(pool, name=f"{pool.name}-{index}")
        for pool, group in zip(pools(deployment, config_dir), deployment.groups, strict=True)
        for index in range(group.pool.count)
    ]


def front(deployment: Deployment, config_dir: str) -> list[Process]:
    """What stands between the workers and a client, from the workers outwards."""
    network = deployment.network
    processes = []
    if deployment.router == "splitserve":
        processes.append(Process("router", _ours("router", config_dir)))
    frontend = _ours("router.frontend", config_dir)
    if not has_proxy(network):
        return [*processes, Process("frontend", frontend)]
    hidden = frontend_port(network)
    return [
        *processes,
        Process("frontend", [*frontend, "--port", str(hidden)]),
        Process("proxy", proxy_arguments(network.host, network.port, hidden)),
    ]


def has_proxy(network: Network) -> bool:
    return not (network.no_auth or is_loopback(network.host))


def frontend_port(network: Network) -> int:
    """Behind the proxy, the frontend takes the next port on loopback."""
    if not has_proxy(network):
        return network.port
    return network.port + 1 if network.port < 65535 else network.port - 1


def _worker(deployment: Deployment, group: WorkerGroup, config_dir: str) -> Process:
    role = group.pool.role
    if deployment.backend == "trtllm":
        config = f"{config_dir}/{trtllm.engine_file_name(group)}"
        return Process(
            role.value, trtllm.worker_arguments(deployment, group, config), "nvidia", group
        )
    module = "prefill" if role is Role.PREFILL else "decode"
    return Process(role.value, _ours(module, config_dir), group=group)


def _ours(module: str, config_dir: str) -> list[str]:
    return ["-P", "-m", module, "--deployment", f"{config_dir}/{DEPLOYMENT_FILE}"]
