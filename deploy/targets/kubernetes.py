"""A DynamoGraphDeployment for Dynamo's operator, and the resources that go with it.

The operator supplies discovery and each pod's address, starts the parts of a worker that spans
machines, and makes a Service for port 8000 of the frontend's pods. To the operator, our router is
one more worker.
"""

import re
import zlib
from typing import Any

import msgspec

from deploy import processes
from deploy.backends import DYNAMO_VERSION, backend_of
from deploy.processes import Process
from deploy.targets.autoscaler import autoscaler_resources
from deploy.targets.containers import CONFIG_DIR, in_container, to_yaml
from deploy.targets.describe import title_of
from deploy.targets.machines import num_machines, spanning_groups
from deploy.targets.options import TargetOptions
from deploy.targets.pod_fields import with_pod_fields
from deploy.targets.pods import SERVICE_PORT, Pods, env_list, joins_rack
from deploy.targets.policies import (
    disruption_budget,
    monitoring,
    network_policy,
    pod_labels,
    resource,
)
from deploy.targets.resources import gib, resources_of
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Role
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import plane_environment

FILE = "kubernetes.yaml"
MONITORING_FILE = "monitoring.yaml"  # apart, since a cluster may lack the kinds in it

_HEADING = """\
{title}, written by `splitserve deploy`.
Push the image of the Dockerfile here as {image!r}, then `kubectl apply -f {file}`."""
_MONITORING_HEADING = "For the Prometheus Operator, with a Prometheus in the namespace {}."
_COMPONENT_TYPES = {Role.PREFILL: "prefill", Role.DECODE: "decode", Role.AGGREGATED: "worker"}
# The operator's limit on a deployment's name and a component's together. Where a worker spans
# machines, the component's name counts twice, once with a suffix.
_MAX_NAME_LENGTH = 45
# Across machines the operator hands a command to a shell, and does not quote all of these.
_SHELL_SYNTAX = re.compile(r"[;&|<>()*?#~'$`!\n]")
# The operator wants an engine's name, and leaves a pod on one machine alone whichever it is.
_ANY_FRAMEWORK = "trtllm"


def on_kubernetes(deployment: Deployment) -> Deployment:
    """A Service reaches a pod from outside it, so the endpoint is always beyond loopback."""
    network = deployment.network
    for flag, value in (("--etcd", network.etcd), ("--advertise", network.advertise)):
        if value:
            raise BadInput(f"{flag} is not for Kubernetes, where Dynamo's operator finds the pods")
    if network.port != SERVICE_PORT:
        raise BadInput(f"--port {network.port}: Dynamo's operator serves on port {SERVICE_PORT}")
    spanning = [2 * len(group.pool.role) + len("-ldr") for group in spanning_groups(deployment)]
    longest = _MAX_NAME_LENGTH - max([len(Role.AGGREGATED), *spanning])
    if network.namespace.endswith("-") or len(network.namespace) > longest:
        raise BadInput(
            f"--namespace {network.namespace}: on Kubernetes it has at most {longest} "
            "characters here, and does not end in a dash"
        )
    network = msgspec.structs.replace(network, host="0.0.0.0")
    return msgspec.structs.replace(deployment, network=network)


def kubernetes_files(deployment: Deployment, options: TargetOptions) -> dict[str, str]:
    deployment, folders = in_container(deployment)
    name = deployment.network.namespace
    served = _smallest(deployment) if options.autoscaling else deployment
    configs = processes.config_files(served)
    # New settings get a new name, which is what makes the operator replace the pods. Another
    # number of replicas does not, so that scaling leaves the running ones alone.
    settings = processes.config_files(msgspec.structs.replace(served, replicas=1))
    config_name = f"{name}-{zlib.crc32(msgspec.json.encode(settings)):08x}"
    pods = Pods(deployment, options, folders, config_name)
    graph = _graph(deployment, options, pods)
    documents = [
        graph,
        resource("v1", "ConfigMap", config_name, data=configs),
        network_policy(name),
        *(disruption_budget(name, each["name"]) for each in graph["spec"]["components"]),
    ]
    if pods.downloads and not options.cluster.weights_claim:
        documents.append(_weights_claim(pods.weights_claim, options))
    if any(joins_rack(deployment, group) for group in deployment.groups):
        documents.append(_compute_domain(deployment, pods.rack_template))
    if options.autoscaling:
        documents += autoscaler_resources(deployment, options)
    heading = _HEADING.format(title=title_of(deployment), image=options.image, file=FILE)
    namespace = options.cluster.monitoring_namespace
    scraping = to_yaml(_MONITORING_HEADING.format(namespace), *monitoring(deployment, namespace))
    return {FILE: to_yaml(heading, *documents), MONITORING_FILE: scraping, **configs}


def _smallest(deployment: Deployment) -> Deployment:
    """A router that starts waits for its whole layout, so that must be one that is always there."""
    if spanning := spanning_groups(deployment):
        raise BadInput(f"--autoscale: a worker of {spanning[0].pool} spans machines, and may not")
    replace, groups = msgspec.structs.replace, []
    for group in deployment.groups:
        is_optional = group.pool.role is Role.PREFILL and deployment.layout.is_hybrid
        groups.append(replace(group, pool=replace(group.pool, count=0 if is_optional else 1)))
    return replace(deployment, groups=tuple(groups))


def _graph(deployment: Deployment, options: TargetOptions, pods: Pods) -> dict[str, Any]:
    network = deployment.network
    name = network.namespace

    def component(process: Process, kind: str, count: int, pod: dict[str, Any]) -> dict[str, Any]:
        shared_gib = resources_of(process, deployment, options.footprint).shared_memory_gib
        fields, is_worker = options.cluster.pod_fields, process.group is not None
        template = with_pod_fields(pod, fields, process.name, is_worker=is_worker)
        metadata = template["metadata"]
        metadata["labels"] = metadata.get("labels", {}) | pod_labels(name, process.name)
        return {
            "name": process.name,
            "type": kind,
            "replicas": count,
            # The operator would otherwise take our image's tag for Dynamo's version.
            "runtimeVersionOverride": DYNAMO_VERSION,
            "sharedMemorySize": f"{shared_gib}Gi",
            "podTemplate": template,
        }

    front = {process.name: process for process in processes.front(deployment, CONFIG_DIR)}
    num_frontends = max(network.frontends, deployment.replicas)
    pod = pods.frontend(front["frontend"])
    components = [component(front["frontend"], "frontend", num_frontends, pod)]
    if router := front.get("router"):
        count = max(network.routers, deployment.replicas)
        components.append(component(router, "worker", count, pods.router(router)))
    workers = processes.pools(deployment, CONFIG_DIR)
    for worker, group in zip(workers, deployment.groups, strict=True):
        kind, count = _COMPONENT_TYPES[group.pool.role], group.pool.count * deployment.replicas
        components.append(component(worker, kind, count, pods.worker(worker, group)))
        if options.autoscaling:
            components[-1]["scalingAdapter"] = {}
        if (machines := num_machines(deployment, group)) > 1:
            _check_shell_safe(worker)
            components[-1]["multinode"] = {"nodeCount": machines}

    settings = {"DYN_DISCOVERY_BACKEND": "kubernetes"} | plane_environment(deployment.network)
    spec = {
        "backendFramework": backend_of(deployment).framework or _ANY_FRAMEWORK,
        "env": env_list(settings),
        "components": components,
    }
    graph = resource("nvidia.com/v1beta1", "DynamoGraphDeployment", name, spec=spec)
    graph["metadata"]["annotations"] = {
        "nvidia.com/dynamo-discovery-backend": "kubernetes",
        # The operator's own PodMonitors send no key, and would count the workers a second time.
        "nvidia.com/enable-metrics": "false",
    }
    return graph


def _check_shell_safe(worker: Process) -> None:
    for word in worker.arguments:
        if found := _SHELL_SYNTAX.search(word):
            raise BadInput(
                f"{word!r} has {found[0]!r} in it, and Dynamo's operator passes the command of a "
                "worker that spans machines through a shell: see --served-model-name and --engine"
            )


def _weights_claim(name: str, options: TargetOptions) -> dict[str, Any]:
    """With room for a second checkpoint, as a change of model needs while the old pods run."""
    size_gib = 2 * gib(options.footprint.checkpoint_gb) + 10
    spec: dict[str, Any] = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": f"{size_gib}Gi"}},
    }
    if options.cluster.storage_class:
        spec["storageClassName"] = options.cluster.storage_class
    return resource("v1", "PersistentVolumeClaim", name, spec=spec)


def _compute_domain(deployment: Deployment, template: str) -> dict[str, Any]:
    """NVIDIA's DRA driver opens NVLink between the machines of the pods that claim this."""
    machines = sum(
        group.pool.count * deployment.replicas * num_machines(deployment, group)
        for group in deployment.groups
        if joins_rack(deployment, group)
    )
    spec = {"numNodes": machines, "channel": {"resourceClaimTemplate": {"name": template}}}
    name = deployment.network.namespace
    return resource("resource.nvidia.com/v1beta1", "ComputeDomain", name, spec=spec)
