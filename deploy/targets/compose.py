"""A Compose file for one machine.

The containers share the host's network, IPC and process namespaces, and a worker is given every
GPU and told which to use. CUDA IPC needs all of that, or the KV would cross by TCP.
"""

from pathlib import Path
from typing import Any

from deploy import topology
from deploy.backends import trtllm
from deploy.proxy import KEY_VARIABLE
from deploy.targets import processes
from deploy.targets.containers import (
    CONFIG_DIR,
    GRACE_S,
    MODEL_DIR,
    in_container,
    literal,
    to_yaml,
)
from deploy.targets.image import CACHE_DIR, USER
from splitserve.config.deployment import Deployment
from splitserve.runtime.dynamo_settings import CREDENTIALS, dynamo_environment

FILE = "compose.yaml"

_HEADING = """\
{layout} on the {backend} backend, written by `splitserve deploy`.
Start it with `docker compose up --build`. Secrets come from that command's environment."""
_MOST_FILES = 1_048_576


def compose_files(deployment: Deployment, image: str) -> dict[str, str]:
    deployment, model_folder = in_container(deployment)
    configs = processes.config_files(deployment)
    mounts = [{"type": "volume", "source": "cache", "target": CACHE_DIR}]
    mounts += [_read_only(f"./{name}", f"{CONFIG_DIR}/{name}") for name in configs]
    if model_folder:
        mounts.append(_read_only(model_folder, MODEL_DIR))
    settings = dynamo_environment(deployment.network, Path(CACHE_DIR, "discovery"))
    # A name without a value is passed through from whoever runs Compose.
    environment: dict[str, str | None] = {
        **{name: literal(value) for name, value in settings.items()},
        "HF_HOME": f"{CACHE_DIR}/huggingface",
        **dict.fromkeys(["HF_TOKEN", *(CREDENTIALS if deployment.network.etcd else ())]),
    }

    def service(process: processes.Process) -> dict[str, Any]:
        return {
            "image": trtllm.IMAGE if process.runs_in == "nvidia" else literal(image),
            "command": ["python3", *map(literal, process.arguments)],
            "environment": dict(environment),
            "volumes": mounts,
            "user": USER,
            "network_mode": "host",
            "ulimits": {"nofile": _MOST_FILES},
            "restart": "unless-stopped",
            "stop_grace_period": f"{GRACE_S}s",
            "logging": {"driver": "local"},  # which rotates; the default grows without limit
        }

    services = {}
    workers = processes.workers(deployment, CONFIG_DIR)
    for worker, gpus in zip(workers, _gpus(deployment), strict=True):
        services[worker.name] = entry = service(worker)
        entry |= {"ipc": "host", "pid": "host", "cap_add": ["SYS_PTRACE"]}
        entry["ulimits"] |= {"memlock": -1, "stack": 64 * 2**20}
        if gpus:
            entry["environment"] |= trtllm.WORKER_ENVIRONMENT
            entry["environment"]["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            every_gpu = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
            entry["deploy"] = {"resources": {"reservations": {"devices": [every_gpu]}}}
        if worker.runs_in == "splitserve":
            entry["pull_policy"] = "never"
        # Docker gives a new volume the owner that its folder has in the first image to mount it.
        entry["depends_on"] = ["frontend"]
    for process in processes.front(deployment, CONFIG_DIR):
        services[process.name] = entry = service(process)
        entry |= {"build": "."} if process.name == "frontend" else {"pull_policy": "never"}
        if process.name == "proxy":
            entry["environment"] = {KEY_VARIABLE: None}
            del entry["volumes"]
    document = {
        "name": deployment.network.namespace,
        "services": services,
        "volumes": {"cache": {}},
    }
    heading = _HEADING.format(layout=deployment.layout, backend=deployment.backend)
    return {FILE: to_yaml(heading, document), **configs}


def _gpus(deployment: Deployment) -> list[tuple[str, ...]]:
    """By this machine's links if it has the GPUs; else in index order."""
    layout = deployment.layout
    if deployment.device == "cpu" or deployment.backend == "emulated":
        return [()] * sum(pool.count for pool in layout.pools)
    if len(topology.visible_gpus()) >= deployment.num_devices:
        return topology.assign_gpus(layout)
    return topology.place(layout, [str(index) for index in range(deployment.num_devices)], {})


def _read_only(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": literal(source), "target": target, "read_only": True}
