import pytest

from harness.workload.load import load_workload
from splitserve.config.spec import Spec


@pytest.fixture(scope="session")
def load(tmp_path_factory, tiny_model):
    """Loads a file of this content, for a model whose tokenizer has a token for each byte."""
    folder = tmp_path_factory.mktemp("workloads")

    def load(name, content, **keys):
        path = folder / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_workload(Spec(**{"model": str(tiny_model), "workload": str(path)} | keys))

    return load
