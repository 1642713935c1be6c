"""What we write for GPUs, before a real API server and scheduler."""

import pytest
import yaml

from deploy.targets.pod_fields import Template
from deploy.targets.policies import resource
from tests.deploy.deployments import deployment_of
from tests.deploy.endpoint import until
from tests.deploy.targets.test_schemas import CASES
from tests.deploy.targets.written import ENGINES, written
from tests.kubernetes.control_plane import Refused
from tests.kubernetes.stand_ins import add_node, pod_template, workloads

EXTRAS = {
    "worker_resources": {"rdma/ib": "1"},
    "tolerations": [{"key": "team", "operator": "Exists"}],
    "image_pull_secrets": ["ngc"],
}
# Their CRDs come with NVIDIA's DRA driver and the Prometheus Operator.
UNKNOWN_KINDS = ("ComputeDomain", "PodMonitor")


def resources_of(deployment, folder, **options):
    written(deployment, "kubernetes", folder, **options)
    texts = ((folder / name).read_text() for name in ("kubernetes.yaml", "monitoring.yaml"))
    found = (each for text in texts for each in yaml.safe_load_all(text))
    return [each for each in found if each["kind"] not in UNKNOWN_KINDS]


def pods_of(graph):
    for component in graph["spec"]["components"]:
        template = pod_template(graph, component)
        yield resource("v1", "Pod", component["name"], spec=template["spec"])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ENGINES)
def test_every_resource_and_pod_passes_a_strict_dry_run(cluster, tmp_path, engine, case):
    layout, changes = CASES[case]
    graph, *others = resources_of(
        deployment_of(layout, backend=engine, **changes), tmp_path, **EXTRAS
    )
    given = [graph, *others, *pods_of(graph)]
    assert cluster.create("default", *given, dry_run=True).count("server dry run") == len(given)


def test_a_misspelt_field_of_ones_own_fails_it(cluster, tmp_path):
    fields = {"workers": Template(spec={"nodeSelecter": {"a": "b"}})}
    graph, *_ = resources_of(deployment_of("8A"), tmp_path, pod_fields=fields)
    with pytest.raises(Refused, match=r"unknown field .*nodeSelecter"):
        cluster.create("default", graph, dry_run=True)


def test_all_but_workers_with_rdma_meet_the_baseline_pod_security_level(cluster, tmp_path):
    namespace = resource("v1", "Namespace", "baseline")
    namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.create("default", namespace)
    graph, *_ = resources_of(deployment_of("8A"), tmp_path)
    cluster.create("baseline", *pods_of(graph), dry_run=True)
    graph, *_ = resources_of(deployment_of("3P+5D"), tmp_path)
    with pytest.raises(Refused, match="IPC_LOCK"):
        cluster.create("baseline", *pods_of(graph), dry_run=True)


def test_each_pool_is_scheduled_on_its_kind_of_gpu_or_not_at_all(cluster, tmp_path):
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("nvidia.com/gpu", "team")]
    for product in ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H200", "NVIDIA-L40S"):
        labels, room = {"nvidia.com/gpu.product": product}, {"nvidia.com/gpu": "8", "rdma/ib": "8"}
        add_node(cluster, product.lower(), labels=labels, taints=taints, resources=room)
    deployment = deployment_of("2P@h100+3Dtp4@h200", checkpoint="/models/llama")
    graph, *_ = resources_of(deployment, tmp_path, **EXTRAS)
    cluster.kubectl("create", "namespace", "mixed")
    cluster.create("mixed", *workloads(graph))

    def nodes(component):
        """Of the pods that the scheduler has judged."""
        pods = cluster.get("mixed", "pods", "-l", f"splitserve/component={component}")
        return sorted(p["spec"].get("nodeName", "") for p in pods if p["status"].get("conditions"))

    until(lambda: (len(nodes("prefill")), len(nodes("decode"))) == (2, 3))
    assert nodes("prefill") == ["nvidia-h100-80gb-hbm3"] * 2
    assert nodes("decode") == ["", "nvidia-h200", "nvidia-h200"]
