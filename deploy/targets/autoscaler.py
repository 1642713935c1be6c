"""The autoscaler on Kubernetes: one pod, which may read and set its own pools' replicas."""

import zlib

from deploy.targets.containers import CONFIG_DIR
from deploy.targets.options import TargetOptions
from deploy.targets.pod_fields import with_pod_fields
from deploy.targets.pods import METRICS_KEY_SECRET, SERVICE_PORT, UNPRIVILEGED
from deploy.targets.policies import Resource, resource
from splitserve.config.deployment import Deployment
from splitserve.runtime.api_key import KEY_VARIABLE, needs_key

API_VERSION, ADAPTERS = "nvidia.com/v1beta1", "dynamographdeploymentscalingadapters"
_FILE = "autoscaling.json"
_RBAC = "rbac.authorization.k8s.io"
_RESOURCES = {"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "1", "memory": "4Gi"}}


def autoscaler_resources(deployment: Deployment, options: TargetOptions) -> list[Resource]:
    """The operator names an adapter, like the frontend's Service, by deployment and component."""
    assert options.autoscaling
    graph = deployment.network.namespace
    name, adapters = f"{graph}-autoscaler", [f"{graph}-{g.pool.role}" for g in deployment.groups]
    config_name = f"{name}-{zlib.crc32(options.autoscaling.encode()):08x}"
    rule = {
        "apiGroups": [API_VERSION.partition("/")[0]],
        "resources": [f"{ADAPTERS}/scale"],
        "resourceNames": adapters,
        "verbs": ["get", "patch"],
    }
    key = {"name": METRICS_KEY_SECRET, "key": "key", "optional": not needs_key(deployment.network)}
    endpoint = f"http://{graph}-frontend:{SERVICE_PORT}"
    main = {
        "name": "main",
        "image": options.image,
        "command": ["python3", "-P", "-m", "harness.autoscale.kubernetes"],
        "args": [f"{CONFIG_DIR}/{_FILE}", endpoint, *adapters],
        "env": [{"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": key}}],
        "volumeMounts": [{"name": "config", "mountPath": CONFIG_DIR, "readOnly": True}],
        "resources": _RESOURCES,
        "securityContext": UNPRIVILEGED,
    }
    secrets = [{"name": each} for each in options.cluster.image_pull_secrets]
    pod = {
        **({"imagePullSecrets": secrets} if secrets else {}),
        "containers": [main],
        "volumes": [{"name": "config", "configMap": {"name": config_name}}],
    }
    template = with_pod_fields(pod, options.cluster.pod_fields, "autoscaler", is_worker=False)
    # Not the deployment's own label, which would let it through the NetworkPolicy to the workers.
    labels = {"splitserve/autoscaler": graph}
    template["metadata"]["labels"] = template["metadata"].get("labels", {}) | labels
    template["spec"]["serviceAccountName"] = name  # whichever the user gives to all pods
    workload = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # two would undo each other's decisions
        "selector": {"matchLabels": labels},
        "template": template,
    }
    return [
        resource("v1", "ServiceAccount", name),
        resource(f"{_RBAC}/v1", "Role", name, rules=[rule]),
        resource(
            f"{_RBAC}/v1",
            "RoleBinding",
            name,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name}],
        ),
        resource("v1", "ConfigMap", config_name, data={_FILE: options.autoscaling}),
        resource("apps/v1", "Deployment", name, spec=workload),
    ]
