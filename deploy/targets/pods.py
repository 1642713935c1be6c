"""The pod of each component on Kubernetes. Dynamo's operator merges its own defaults into it."""

import math
from typing import Any

from deploy.backends import backend_of
from deploy.backends.nvidia import needs_rack
from deploy.processes import Process, watchdog_options
from deploy.targets.containers import (
    CONFIG_DIR,
    HUB_HOME,
    STARTUP_S,
    arguments_in_container,
    download_process,
    downloads,
    frontend_check,
    grace_period_s,
    literal,
)
from deploy.targets.image import CACHE_DIR
from deploy.targets.machines import (
    GPU_PRODUCTS,
    PRODUCT_LABEL,
    devices_per_machine,
    num_machines,
    uses_gpus,
)
from deploy.targets.options import TargetOptions
from deploy.targets.resources import resources_of
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.spec import Device
from splitserve.runtime.api_key import KEY_VARIABLE, needs_key

SERVICE_PORT = 8000
SYSTEM_PORT = 9090  # where the operator has a worker answer probes, and show its metrics
KEY_SECRET = "splitserve-api-key"
METRICS_KEY_SECRET = "splitserve-metrics-key"  # one of those keys, for Prometheus to send
HUB_SECRET = "hf-token-secret"  # as in NVIDIA's examples
GPU = "nvidia.com/gpu"
UNPRIVILEGED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}

_UNWELL_S = 30  # before a probe fails
_RACK_CLAIM = "compute-domain-channel"
# Open MPI, by which TensorRT-LLM starts its ranks, otherwise refuses to run as root.
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# A Service sends requests to a stopping pod until every node has heard of it.
_BEFORE_STOP = {"preStop": {"exec": {"command": ["sleep", "5"]}}}

Container = dict[str, Any]


def joins_rack(deployment: Deployment, group: WorkerGroup) -> bool:
    return uses_gpus(deployment) and needs_rack(deployment, group)


def env_list(settings: dict[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "value": literal(value)} for name, value in settings.items()]


class Pods:
    """`deployment` is as a container sees it, with `folders` of weights by their mounts."""

    def __init__(
        self,
        deployment: Deployment,
        options: TargetOptions,
        folders: dict[str, str],
        config_map: str,
    ) -> None:
        self._deployment, self._options = deployment, options
        name = deployment.network.namespace
        self.rack_template = f"{name}-nvlink"
        self.weights_claim = options.cluster.weights_claim or f"{name}-weights"
        self.downloads = downloads(deployment)
        self._volumes: list[dict[str, Any]] = [
            {"name": "config", "configMap": {"name": config_map}}
        ]
        self._mounts: list[dict[str, Any]] = [
            {"name": "config", "mountPath": CONFIG_DIR, "readOnly": True}
        ]
        self._mount_weights(folders)

    def frontend(self, frontend: Process) -> dict[str, Any]:
        """The operator's own probes would restart it.

        They have no key, and `/live` is a 503 until workers have loaded.
        """
        alive, ready = (
            {"exec": {"command": frontend_check(SERVICE_PORT, path)}}
            for path in ("/v1/models", "/health")
        )
        main = self._watched(frontend) | _probes(alive, ready, 600, _UNWELL_S)
        main["lifecycle"] = _BEFORE_STOP
        keys = {
            "name": KEY_SECRET,
            "key": "key",
            "optional": not needs_key(self._deployment.network),
        }
        main["env"].append({"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": keys}})
        return self._pod(main)

    def router(self, router: Process) -> dict[str, Any]:
        return self._pod(self._watched(router) | _worker_probes())

    def worker(self, worker: Process, group: WorkerGroup) -> dict[str, Any]:
        deployment = self._deployment
        main = self._watched(worker) | _worker_probes(worker.hung_s)
        pod = self._pod(main)
        if worker.image:
            # NVIDIA's workers leave discovery, wait this long, and then cut their streams.
            drain_s = f"{deployment.deadlines.drain_s:g}"
            main["env"] += env_list({"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": drain_s})
        if name := backend_of(deployment).pod_address_variable:
            address = {"fieldRef": {"fieldPath": "status.podIP"}}
            main["env"].append({"name": name, "valueFrom": address})
        if backend_of(deployment).runs_model:
            download = download_process(deployment)
            pod["initContainers"] = [self._main(download) | {"name": download.name}]
        devices = dict(self._options.cluster.worker_resources)
        tolerations = self._options.cluster.tolerations
        if uses_gpus(deployment):
            devices[GPU] = str(devices_per_machine(deployment, group))
            pod["affinity"] = _on_nodes_of(deployment.device_of(group))
            tolerations = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}, *tolerations]
            # To pin memory for RDMA. An added capability takes effect only for root. A pod sees
            # only its own GPUs, so it gains nothing from the host's processes, or tracing them.
            if deployment.layout.prefill or num_machines(deployment, group) > 1:
                main["securityContext"] = {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
                main["env"] += env_list(_AS_ROOT)
        if tolerations:
            pod["tolerations"] = tolerations
        for amounts in main["resources"].values():
            amounts |= devices
        if joins_rack(deployment, group):
            claim = {"name": _RACK_CLAIM, "resourceClaimTemplateName": self.rack_template}
            pod["resourceClaims"] = [claim]
            main["resources"]["claims"] = [{"name": _RACK_CLAIM}]
        return pod

    def _mount_weights(self, folders: dict[str, str]) -> None:
        are_in_claim = self._options.cluster.weights_claim
        if self.downloads or (folders and are_in_claim):
            claim = {"persistentVolumeClaim": {"claimName": self.weights_claim}}
            self._volumes.append({"name": "weights", **claim})
        if self.downloads:
            self._mounts.append({"name": "weights", "mountPath": CACHE_DIR})
        for path, folder in folders.items():
            mount = {"name": "weights", "mountPath": path, "readOnly": True}
            if are_in_claim:
                mount["subPath"] = literal(folder.lstrip("/"))
            else:
                mount["name"] = path.lstrip("/")
                host_path = {"path": folder, "type": "Directory"}
                self._volumes.append({"name": mount["name"], "hostPath": host_path})
            self._mounts.append(mount)

    def _pod(self, main: Container) -> dict[str, Any]:
        secrets = [{"name": name} for name in self._options.cluster.image_pull_secrets]
        return {
            **({"imagePullSecrets": secrets} if secrets else {}),
            "containers": [main],
            "volumes": self._volumes,
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": grace_period_s(self._deployment),
        }

    def _watched(self, process: Process) -> Container:
        """Dynamo's own threads answer the probes of ours, even if its Python is stuck.

        NVIDIA's workers are left to the probes, since the operator rewrites their commands.
        """
        main = self._main(process)
        if not process.image:
            options = watchdog_options(self._deployment, process)
            main["args"][:0] = ["-P", "-m", "deploy.watchdog", *options, "python3"]
        return main

    def _main(self, process: Process) -> Container:
        settings = process.defaults | process.environment
        if self.downloads:
            settings["HF_HOME"] = HUB_HOME
        needs = resources_of(process, self._deployment, self._options.footprint)
        container: Container = {
            "name": "main",
            "image": process.image or self._options.image,
            "command": ["python3"],
            "args": arguments_in_container(self._deployment, process),
            "env": env_list(settings),
            "envFrom": [{"secretRef": {"name": HUB_SECRET, "optional": True}}],
            "volumeMounts": self._mounts,
            "resources": {
                "requests": {"cpu": str(needs.cores), "memory": f"{needs.memory_gib}Gi"},
                "limits": {"cpu": str(needs.max_cores), "memory": f"{needs.max_memory_gib}Gi"},
            },
        }
        if process.group is None:
            container["securityContext"] = UNPRIVILEGED
        return container


def _on_nodes_of(device: Device) -> dict[str, Any]:
    is_planned = {"key": PRODUCT_LABEL, "operator": "In", "values": list(GPU_PRODUCTS[device])}
    nodes = {"nodeSelectorTerms": [{"matchExpressions": [is_planned]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nodes}}


def _worker_probes(hung_s: float | None = None) -> dict[str, Any]:
    """The operator's routes. Its own liveness probe would restart a worker after one slow reply."""
    alive, ready = (
        {"httpGet": {"path": path, "port": SYSTEM_PORT}} for path in ("/live", "/health")
    )
    return _probes(alive, ready, STARTUP_S, hung_s or _UNWELL_S)


def _probes(
    alive: dict[str, Any], ready: dict[str, Any], startup_s: int, unwell_s: float
) -> dict[str, Any]:
    timing = {
        "periodSeconds": 10,
        "timeoutSeconds": 5,
        "failureThreshold": math.ceil(unwell_s / 10),
    }
    return {
        "startupProbe": alive | timing | {"failureThreshold": startup_s // 10},
        "livenessProbe": alive | timing,
        "readinessProbe": ready | timing,
    }
