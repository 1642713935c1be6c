import os

import aiohttp
import pytest

from tests.deploy.served import STARTUP_S
from tests.vllm.served import serving


def pytest_collection_modifyitems(items):
    """A worker takes minutes to start on a busy machine, and some tests start several."""
    for item in items:
        if item.path.parent.name == "vllm":
            item.add_marker(pytest.mark.timeout(1200))
    # These go last and in this order, because they leave the shared deployment in another layout.
    for last in ("vllm/test_failures.py", "vllm/test_cache_routing.py"):
        items.sort(key=lambda item, last=last: item.path.match(last))


@pytest.fixture(autouse=True)
def patient_client(monkeypatch):
    """A stream may have to wait for a worker to restart."""
    monkeypatch.setattr("tests.serving.client._PATIENCE", aiohttp.ClientTimeout(total=STARTUP_S))


@pytest.fixture(scope="session")
def vllm_python():
    if not (python := os.environ.get("SPLITSERVE_TEST_VLLM")):
        pytest.skip("SPLITSERVE_TEST_VLLM does not name vLLM's Python: run `make test-vllm`")
    return python


@pytest.fixture(scope="session")
def reference(vllm_python, smol_model, tmp_path_factory):
    """One undisturbed worker: what every answer must equal."""
    with serving(vllm_python, smol_model, "1A", tmp_path_factory.mktemp("reference")) as served:
        yield served


@pytest.fixture(scope="session")
def deployment(vllm_python, smol_model, tmp_path_factory):
    """Shared by all tests. Each changes it to the layout that it needs."""
    with serving(vllm_python, smol_model, "1P+1D", tmp_path_factory.mktemp("split")) as served:
        yield served


@pytest.fixture
def split(deployment):
    deployment.resplit("1P+1D")
    return deployment


@pytest.fixture(scope="session")
def tokenizer(smol_model):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(smol_model / "tokenizer.json"))
