"""Kubernetes resources against published schemas.

Kubernetes's own come with `kubernetes-validate`. Dynamo's is not in any package: set
SPLITSERVE_TEST_CRD to deploy/operator/config/crd/bases/nvidia.com_dynamographdeployments.yaml of
its repository.
"""

import os
from pathlib import Path

import jsonschema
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


@pytest.fixture(scope="module")
def crd():
    if not (path := os.environ.get("SPLITSERVE_TEST_CRD")):
        pytest.skip("SPLITSERVE_TEST_CRD does not name the DynamoGraphDeployment's CRD")
    return yaml.load(Path(path).read_bytes(), yaml.CSafeLoader)


def validate(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def as_pod_template(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {}, "template": template}


def closed(schema):
    """The API server refuses a field that a CRD does not list, where JSON Schema would allow it."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    is_open = "properties" not in schema or schema.get("x-kubernetes-preserve-unknown-fields")
    schema = {key: closed(value) for key, value in schema.items()}
    return schema if is_open else {"additionalProperties": False} | schema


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


def test_dynamos_crd_accepts_the_graph(resources, crd):
    graph = resources[0]
    group, version = graph["apiVersion"].split("/")
    assert (group, graph["kind"]) == (crd["spec"]["group"], crd["spec"]["names"]["kind"])
    [served] = [each for each in crd["spec"]["versions"] if each["name"] == version]
    validator = jsonschema.Draft4Validator(closed(served["schema"]["openAPIV3Schema"]))
    assert [error.message for error in validator.iter_errors(graph)] == []
    assert not validator.is_valid(graph | {"spec": graph["spec"] | {"component": []}})
