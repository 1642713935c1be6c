"""A DynamoGraphDeployment for Dynamo's operator, with its settings and a network policy.

The operator supplies discovery, each pod's address and the workers' probes, and makes a Service
for port 8000 of the frontend's pod. To the operator, our router is one more worker.
"""

import zlib
from typing import Any

import msgspec

from deploy.backends import trtllm
from deploy.proxy import KEY_VARIABLE
from deploy.targets import processes
from deploy.targets.containers import CONFIG_DIR, MODEL_DIR, in_container, literal, to_yaml
from splitserve.config.deployment import Deployment, Network
from splitserve.config.layout import Role
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import plane_environment

FILE = "kubernetes.yaml"
SERVICE_PORT = 8000
KEY_SECRET = "splitserve-api-key"

_HEADING = """\
{layout} on the {backend} backend, written by `splitserve deploy`.
Push the image of the Dockerfile here as {image!r}, then `kubectl apply -f {file}`."""
_HUB_SECRET = "hf-token-secret"  # as in NVIDIA's examples
_INSTANCE_LABEL = "splitserve/instance"
# The operator allows 45 characters for a deployment's name and a component's together.
_LONGEST_NAME = 45 - len(Role.AGGREGATED)
_COMPONENT_TYPES = {Role.PREFILL: "prefill", Role.DECODE: "decode", Role.AGGREGATED: "worker"}
_GET = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=4)"


def on_kubernetes(network: Network) -> Network:
    """A Service reaches a pod from outside it, so the endpoint is always beyond loopback."""
    for flag, value in (("--etcd", network.etcd), ("--advertise", network.advertise)):
        if value:
            raise BadInput(f"{flag} is not for Kubernetes, where Dynamo's operator finds the pods")
    if network.port != SERVICE_PORT:
        raise BadInput(f"--port {network.port}: Dynamo's operator serves on port {SERVICE_PORT}")
    if network.namespace.endswith("-") or len(network.namespace) > _LONGEST_NAME:
        raise BadInput(
            f"--namespace {network.namespace}: on Kubernetes it has at most {_LONGEST_NAME} "
            "characters, and does not end in a dash"
        )
    return msgspec.structs.replace(network, host="0.0.0.0")


def kubernetes_files(deployment: Deployment, image: str) -> dict[str, str]:
    deployment, model_folder = in_container(deployment)
    name = deployment.network.namespace
    configs = processes.config_files(deployment)
    # New settings get a new name, which is what makes the operator replace the pods.
    config_name = f"{name}-{zlib.crc32(msgspec.json.encode(configs)):08x}"
    volumes: list[dict[str, Any]] = [{"name": "config", "configMap": {"name": config_name}}]
    mounts = [{"name": "config", "mountPath": CONFIG_DIR, "readOnly": True}]
    if model_folder:
        volumes.append({"name": "model", "hostPath": {"path": model_folder, "type": "Directory"}})
        mounts.append({"name": "model", "mountPath": MODEL_DIR, "readOnly": True})

    def component(process: processes.Process, kind: str) -> dict[str, Any]:
        main = _container(process, image) | {
            "name": "main",
            "envFrom": [{"secretRef": {"name": _HUB_SECRET, "optional": True}}],
            "volumeMounts": mounts,
        }
        if process.group:
            main |= _devices(deployment, process.group.pool.tp)
        return {
            "name": process.name,
            "type": kind,
            "replicas": process.group.pool.count if process.group else 1,
            # The operator would otherwise take our image's tag for Dynamo's version.
            "runtimeVersionOverride": trtllm.DYNAMO_VERSION,
            "podTemplate": {
                "metadata": {"labels": {_INSTANCE_LABEL: name}},
                "spec": {"containers": [main], "volumes": volumes},
            },
        }

    front = {process.name: process for process in processes.front(deployment, CONFIG_DIR)}
    components = [component(front["frontend"], "frontend")]
    containers = components[0]["podTemplate"]["spec"]["containers"]
    containers[0] |= _frontend_probes(processes.frontend_port(deployment.network))
    if "proxy" in front:
        containers.append(_proxy(front["proxy"], image))
    if "router" in front:
        components.append(component(front["router"], "worker"))
    for pool, group in zip(processes.pools(deployment, CONFIG_DIR), deployment.groups, strict=True):
        components.append(component(pool, _COMPONENT_TYPES[group.pool.role]))

    settings = {"DYN_DISCOVERY_BACKEND": "kubernetes"} | plane_environment(deployment.network)
    graph = {
        "apiVersion": "nvidia.com/v1beta1",
        "kind": "DynamoGraphDeployment",
        "metadata": {
            "name": name,
            "annotations": {"nvidia.com/dynamo-discovery-backend": "kubernetes"},
        },
        "spec": {"backendFramework": "trtllm", "env": _env(settings), "components": components},
    }
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": config_name},
        "data": configs,
    }
    heading = _HEADING.format(
        layout=deployment.layout, backend=deployment.backend, image=image, file=FILE
    )
    return {FILE: to_yaml(heading, graph, config_map, _network_policy(name)), **configs}


def _container(process: processes.Process, image: str) -> dict[str, Any]:
    return {
        "name": process.name,
        "image": trtllm.IMAGE if process.runs_in == "nvidia" else image,
        "command": ["python3"],
        "args": [literal(word) for word in process.arguments],
    }


def _devices(deployment: Deployment, count: int) -> dict[str, Any]:
    if deployment.backend == "emulated":
        return {}
    if deployment.device == "cpu":
        return {"resources": {"requests": {"cpu": str(count)}}}
    return {
        "env": _env(trtllm.WORKER_ENVIRONMENT),
        "resources": {"limits": {"nvidia.com/gpu": str(count)}},
    }


def _proxy(process: processes.Process, image: str) -> dict[str, Any]:
    key = {"secretKeyRef": {"name": KEY_SECRET, "key": "key"}}
    return _container(process, image) | {
        "env": [{"name": KEY_VARIABLE, "valueFrom": key}],
        "readinessProbe": {"tcpSocket": {"port": SERVICE_PORT}},
    }


def _frontend_probes(port: int) -> dict[str, Any]:
    """The operator's own would restart the frontend.

    The proxy refuses them for want of a key, and `/live` is a 503 until the workers have loaded.
    """

    def probe(path: str, failures: int) -> dict[str, Any]:
        command = ["python3", "-c", _GET, f"http://127.0.0.1:{port}{path}"]
        return {"exec": {"command": command}, "timeoutSeconds": 5, "failureThreshold": failures}

    return {
        "startupProbe": probe("/v1/models", 30),
        "livenessProbe": probe("/v1/models", 3),
        "readinessProbe": probe("/health", 3),
    }


def _network_policy(name: str) -> dict[str, Any]:
    """Workers and the router check no key, so other pods may reach the endpoint alone."""
    ours = {"matchLabels": {_INSTANCE_LABEL: name}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name},
        "spec": {
            "podSelector": ours,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": ours}]}, {"ports": [{"port": SERVICE_PORT}]}],
        },
    }


def _env(settings: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": literal(value)} for name, value in settings.items()]
