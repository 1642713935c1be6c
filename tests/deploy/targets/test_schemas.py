"""Our resources against Kubernetes's own schemas. tests/kubernetes/ asks a real API server."""

import kubernetes_validate
import msgspec
import pytest
import yaml

from tests.deploy.deployments import deployment_of
from tests.deploy.targets.operator_types import Graph
from tests.deploy.targets.written import ENGINES, written

KUBERNETES = "1.34"
CASES = {
    "split": ("2P+3Dtp2", {"replicas": 2}),
    "folder": ("8A", {"checkpoint": "/models/llama"}),
    "rack": ("2Pdep4+1Ddep32", {"device": "gb200", "engine": {"num_drafts": 3}}),
}


@pytest.fixture(scope="module", params=[(e, c) for e in ENGINES for c in CASES], ids="-".join)
def resources(request, tmp_path_factory):
    engine, case = request.param
    layout, changes = CASES[case]
    deployment = deployment_of(layout, backend=engine, **changes)
    folder = written(deployment, "kubernetes", tmp_path_factory.mktemp("out"))
    return list(yaml.safe_load_all((folder / "kubernetes.yaml").read_text()))


def validate(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def as_pod_template(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {}, "template": template}


def test_kubernetes_accepts_each_pod_and_each_resource_of_its_own(resources):
    graph, *others = resources
    for component in msgspec.convert(graph, Graph).spec.components:
        validate(as_pod_template(component.pod_template))
    own = [each for each in others if "nvidia.com" not in each["apiVersion"]]
    assert {"ConfigMap", "NetworkPolicy"} <= {each["kind"] for each in own}
    for resource in own:
        validate(resource)


def test_kubernetes_refuses_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError, match="hostPid"):
        validate(as_pod_template({"spec": {"containers": [], "hostPid": True}}))
