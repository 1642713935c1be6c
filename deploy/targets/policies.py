"""What stands beside the pods on Kubernetes: who may reach them, evict them and scrape them."""

from typing import Any

from deploy.targets.pods import METRICS_KEY_SECRET, SERVICE_PORT, SYSTEM_PORT
from splitserve.config.deployment import Deployment
from splitserve.runtime.api_key import needs_key

Resource = dict[str, Any]

_INSTANCE_LABEL, _COMPONENT_LABEL = "splitserve/instance", "splitserve/component"


def resource(api_version: str, kind: str, name: str, **body: Any) -> Resource:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def pod_labels(name: str, component: str) -> dict[str, str]:
    return {_INSTANCE_LABEL: name, _COMPONENT_LABEL: component}


def network_policy(name: str) -> Resource:
    """Workers and the router check no key, so other pods may reach the endpoint alone."""
    among_ours = {"from": [{"podSelector": _our_pods(name)}]}
    return _ingress_policy(name, name, among_ours, {"ports": [{"port": SERVICE_PORT}]})


def disruption_budget(name: str, component: str) -> Resource:
    """Draining nodes takes one pod of a component at a time, and never waits for a broken one."""
    spec = {
        "selector": {"matchLabels": pod_labels(name, component)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return resource("policy/v1", "PodDisruptionBudget", f"{name}-{component}", spec=spec)


def monitoring(deployment: Deployment, namespace: str) -> list[Resource]:
    """For a Prometheus in `namespace`. Nothing else gets in: a worker's port also controls it."""
    name = deployment.network.namespace
    # The operator gives the frontend's port and the other pods' these names.
    frontend: dict[str, Any] = {"port": "http", "path": "/metrics"}
    if needs_key(deployment.network):
        frontend["authorization"] = {"credentials": {"name": METRICS_KEY_SECRET, "key": "key"}}
    spec = {
        "selector": _our_pods(name),
        "podTargetLabels": [_COMPONENT_LABEL],
        "podMetricsEndpoints": [frontend, {"port": "system", "path": "/metrics"}],
    }
    prometheus = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
    }
    scrapes = {"from": [prometheus], "ports": [{"port": SYSTEM_PORT}]}
    return [
        resource("monitoring.coreos.com/v1", "PodMonitor", name, spec=spec),
        _ingress_policy(f"{name}-metrics", name, scrapes),
    ]


def _ingress_policy(policy: str, name: str, *rules: dict[str, Any]) -> Resource:
    spec = {"podSelector": _our_pods(name), "policyTypes": ["Ingress"], "ingress": list(rules)}
    return resource("networking.k8s.io/v1", "NetworkPolicy", policy, spec=spec)


def _our_pods(name: str) -> dict[str, Any]:
    return {"matchLabels": {_INSTANCE_LABEL: name}}
