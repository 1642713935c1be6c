"""Today's models resolve into workers for every engine, and into a rehearsal."""

from pathlib import Path

import msgspec
import pytest

from deploy import processes
from deploy.launch import launched
from harness.plan.from_spec.notes import assumption_notes
from harness.plan.from_spec.questions import question_of
from harness.resolve import localize, resolve
from splitserve.config.deployment import Deployment
from splitserve.config.layout import parse_layout
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json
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


def newer(test_data, model, backend, layout, **keys):
    keys = {"device": "b200", "layouts": (layout,), **keys}
    spec = Spec(model=str(test_data / "serving-2/configs" / model), backend=backend, **keys)
    return resolve(spec, parse_layout(layout))


def test_each_engine_is_told_how_to_keep_and_move_a_state(test_data):
    vllm, sglang, trtllm = (
        newer(test_data, "Qwen3.5-27B", backend, "1P+1Dtp2")
        for backend in ("vllm", "sglang", "trtllm")
    )
    assert msgspec.json.decode(to_json(vllm), type=Deployment) == vllm
    stand_in = newer(test_data, "Qwen3.5-27B", "emulated", "1P+1Dtp2").checkpoint
    assert read_model_config(Path(stand_in)).vocab_size == 248_320
    for worker in processes.pools(vllm, "."):
        assert worker.environment["VLLM_SSM_CONV_STATE_LAYOUT"] == "DS"
        assert "--language-model-only" in worker.arguments
    prefill, decode = processes.pools(sglang, ".")
    slots = prefill.arguments[prefill.arguments.index("--max-mamba-cache-size") + 1]
    assert int(slots) == 5 * prefill.group.engine.max_batch_size
    assert "--max-mamba-cache-size" not in decode.arguments  # with no cache it counts them itself
    files = processes.config_files(trtllm).values()
    assert sum("periodic_snapshot_interval: 256" in text for text in files) == 2


@pytest.mark.parametrize(
    ("model", "layout", "keys", "feature"),
    [
        ("gemma-4-26B-A4B", "1P+1D", {}, "a split"),
        ("MiniMax-M3", "1Atep8", {"prefix_caching": True}, "a prefix cache"),
        ("MiniMax-M3", "1Atep8", {"speculation": "mtp1"}, "multi-token prediction"),
        ("DeepSeek-V4-Flash", "1Atep4", {"device": "h200"}, "GPUs before Blackwell"),
        ("Kimi-K3", "1Adep32", {"device": "h200"}, "GPUs before Blackwell"),
    ],
)
def test_what_tensorrt_llm_lacks_for_a_family_is_refused(test_data, model, layout, keys, feature):
    with pytest.raises(BadInput, match=f"TensorRT-LLM does not support {feature} for"):
        newer(test_data, model, "trtllm", layout, **keys)


def test_a_plan_says_that_it_left_out_what_the_engine_lacks(test_data):
    model = str(test_data / "serving-2/configs/gemma-4-26B-A4B")
    question = question_of(spec := Spec(model=model, device="h100"), None)
    assert not (question.can_run(parse_layout("1P+1D")) or question.choices.prefix_caching)
    assert sum(note.startswith("No layout has") for note in assumption_notes(spec, question)) == 2


def test_replicas_that_span_machines_are_rehearsed_with_drafts(test_data, tmp_path):
    keys = {"speculation": "mtp3", "replicas": 2, "served_model_name": "r1", "port": 0}
    deployment = localize(resolved(test_data, "DeepSeek-R1-0528", "emulated", **keys))
    with launched(deployment, tmp_path) as running:
        assert len(tokens(running.url, "r1", [7] * 300, 25)) == 25
        workers = running.status().workers
        assert [len(worker.devices) for worker in workers] == [8, 8, 16, 16]
        assert len({device for worker in workers for device in worker.devices}) == 48
        assert sum(worker.transfers_done for worker in workers[2:]) == 1
