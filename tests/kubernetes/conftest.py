import gzip
import os
from pathlib import Path

import pytest
import yaml

from tests.kubernetes.control_plane import running


@pytest.fixture(scope="session")
def cluster(test_data, tmp_path_factory):
    """With Dynamo's CRDs, less the old versions, which only its operator's webhook converts.

    The files are gzipped from `deploy/operator/config/crd/bases/` in Dynamo's repository.
    """
    if not (programs := os.environ.get("SPLITSERVE_TEST_KUBERNETES")):
        pytest.skip("SPLITSERVE_TEST_KUBERNETES is not set: run `make test-kubernetes`")
    with running(Path(programs), tmp_path_factory.mktemp("cluster")) as cluster:
        kinds = dict.fromkeys(("graphdeployments", "graphdeploymentscalingadapters"), "v1beta1")
        for kind, version in (kinds | {"workermetadatas": "v1alpha1"}).items():
            with gzip.open(test_data / f"kubernetes/nvidia.com_dynamo{kind}.yaml.gz") as file:
                crd = yaml.load(file, yaml.CSafeLoader)
            crd["spec"].pop("conversion", None)
            [kept] = [each for each in crd["spec"]["versions"] if each["name"] == version]
            crd["spec"]["versions"] = [kept | {"storage": True}]
            cluster.create("default", crd)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        yield cluster
