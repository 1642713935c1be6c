import pytest

from tests.splitserve.engine.checkpoints import SHAPES, write_checkpoint


@pytest.fixture(scope="session", params=SHAPES)
def odd_model(request, tmp_path_factory):
    """The folder of a small Llama of awkward shape."""
    return write_checkpoint(tmp_path_factory.mktemp(request.param), **SHAPES[request.param])
