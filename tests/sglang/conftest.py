import functools
import os

import pytest
import torch
import transformers

from tests.deploy.nvidia import install_nvidia_smi
from tests.sglang.served import serving
from tests.vllm.conftest import patient_client, split, tokenizer  # noqa: F401


def pytest_collection_modifyitems(items):
    """A worker takes a minute or more to start. The tests that start more of them go last."""
    for item in items:
        if item.path.parent.name == "sglang":
            item.add_marker(pytest.mark.timeout(1200))
    items.sort(key=lambda item: item.path.match("sglang/test_restarts.py"))


@pytest.fixture(scope="session")
def deployment(smol_model, tmp_path_factory):
    """Shared by all tests. Each changes it to the layout that it needs."""
    if "SPLITSERVE_TEST_SGLANG" not in os.environ:
        pytest.skip("SPLITSERVE_TEST_SGLANG does not name SGLang's Python: run `make test-sglang`")
    folder = tmp_path_factory.mktemp("sglang")
    with pytest.MonkeyPatch.context() as patch:
        install_nvidia_smi(folder, patch, count=2, products=("NVIDIA H100 80GB HBM3",))
        with serving(smol_model, "1P+1D", folder) as served:
            yield served


@pytest.fixture(scope="session")
def model(smol_model):
    torch.set_num_threads(1)  # more would only fight the workers for the cores
    return transformers.AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)


@pytest.fixture(scope="session")
def greedy(model):
    """Transformers' answer, which every layout must give."""

    @functools.cache
    def answer(prompt, count):
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    return lambda prompt, count: answer(tuple(prompt), count)
