import functools
import os
from pathlib import Path

import pytest

from tests.splitserve.engine.checkpoints import FAMILIES, SHAPES, write_checkpoint

# Triton reads this when it is imported, which transformers may do before any GPU test.
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def checkpoint_named(tmp_path_factory):
    @functools.cache
    def write(name):
        return write_checkpoint(tmp_path_factory.mktemp(name), **(SHAPES | FAMILIES)[name])

    return write


@pytest.fixture(scope="session", params=SHAPES)
def odd_model(request, checkpoint_named):
    """The folder of a small Llama of awkward shape."""
    return checkpoint_named(request.param)


@pytest.fixture(scope="session", params=SHAPES | FAMILIES)
def any_model(request, checkpoint_named):
    """The same, or a small Qwen2, Qwen3 or Mistral."""
    return checkpoint_named(request.param)
