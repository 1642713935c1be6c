import asyncio
import inspect
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test in a loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture(scope="session")
def test_data():
    """The folder of public reference files, which are not part of the project."""
    folder = os.environ.get("SPLITSERVE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPLITSERVE_TEST_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def smol_model():
    """The folder of SmolLM2-135M-Instruct."""
    from splitserve.config.spec import DEFAULT_MODEL
    from splitserve.hub import locate

    return locate(DEFAULT_MODEL, with_weights=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random-weight Llama with a byte tokenizer and a chat template."""
    from tests.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))
