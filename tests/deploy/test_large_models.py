"""Today's models resolve into workers for every engine, and into a rehearsal."""

from pathlib import Path

import pytest

from deploy import processes
from deploy.launch import launched
from harness.resolve import localize, resolve
from splitserve.config.layout import parse_layout
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import Spec
from tests.deploy.endpoint import tokens

LAYOUTS = {
    "DeepSeek-R1-0528": "1Ptep8+1Ddep16",
    "gpt-oss-120b": "1P+1Dtep2",
    "Llama-3.3-70B-Instruct": "1Ptp2+1Dtp4",
    "Mixtral-8x7B-v0.1": "1Ptp2+1Dtep2",
    "Qwen3-235B-A22B": "1Ptep4+1Ddep8",
    "Qwen3-30B-A3B": "1P+1Ddep2",
    "Qwen3-VL-30B-A3B-Instruct": "1P+1D",
}


def resolved(test_data, model, backend, **keys):
    folder, layout = test_data / "serving/configs" / model, LAYOUTS[model]
    spec = Spec(model=str(folder), device="b200", backend=backend, layouts=(layout,), **keys)
    return resolve(spec, parse_layout(layout))


@pytest.mark.parametrize("model", LAYOUTS)
def test_each_engine_gets_a_share_of_memory_that_holds_the_weights(test_data, model):
    for backend, flag in (
        ("vllm", "--gpu-memory-utilization"),
        ("sglang", "--mem-fraction-static"),
    ):
        for worker in processes.pools(resolved(test_data, model, backend), "."):
            share = float(worker.arguments[worker.arguments.index(flag) + 1])
            engine = worker.group.engine
            assert engine.weights_share + engine.kv_share - 1e-3 < share < 1
    files = processes.config_files(resolved(test_data, model, "trtllm"))
    uses_v2 = "true" if model == "gpt-oss-120b" else "false"
    assert sum(f"use_kv_cache_manager_v2: {uses_v2}" in text for text in files.values()) == 2
    emulated = localize(resolved(test_data, model, "emulated"))
    real = read_model_config(test_data / "serving/configs" / model)
    assert read_model_config(Path(emulated.checkpoint)).vocab_size == real.vocab_size


def test_replicas_that_span_machines_are_rehearsed_with_drafts(test_data, tmp_path):
    keys = {"speculation": "mtp3", "replicas": 2, "served_model_name": "r1", "port": 0}
    deployment = localize(resolved(test_data, "DeepSeek-R1-0528", "emulated", **keys))
    with launched(deployment, tmp_path) as running:
        assert len(tokens(running.url, "r1", [7] * 300, 25)) == 25
        workers = running.status().workers
        assert [len(worker.devices) for worker in workers] == [8, 8, 16, 16]
        assert len({device for worker in workers for device in worker.devices}) == 48
        assert sum(worker.transfers_done for worker in workers[2:]) == 1
