"""A model is planned as what it is, or refused by name."""

import pytest

from harness.models import kv_dtype_of
from harness.plan.from_spec.machines import machine_for, weights_gb
from harness.plan.from_spec.notes import assumption_notes
from harness.plan.from_spec.questions import question_of
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.costs.configs import DEEPSEEK, LLAMA, written

FP8 = {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["lm_head"]}}


def model_of(folder, config, name="config.json", **keys):
    return machine_for(Spec(model=written(folder, config, name), device="h100", **keys)).model


def test_a_recorded_precision_is_planned_as_the_flag_would_be(tmp_path):
    recorded = model_of(tmp_path, LLAMA | FP8)
    assert recorded == model_of(tmp_path, LLAMA, weights="fp8") != model_of(tmp_path, LLAMA)


def test_planning_another_precision_than_the_checkpoints_says_so(tmp_path):
    spec = Spec(model=written(tmp_path, LLAMA | FP8), device="h200", weights="bf16")
    assert any(
        "the checkpoint holds fp8" in note
        for note in assumption_notes(spec, question_of(spec, None))
    )


def test_unquantized_modules_keep_their_16_bits(tmp_path):
    def size_gb(*kept):
        table = {"quant_method": "fp8", "modules_to_not_convert": kept}
        config = LLAMA | {"quantization_config": table}
        return weights_gb(Spec(model=written(tmp_path, config), device="h100"))

    assert size_gb("self_attn") - size_gb() == pytest.approx(80 * 8192 * (10240 + 8192) / 1e9)
    assert size_gb("model.layers.1.mlp") - size_gb() == pytest.approx(3 * 8192 * 28672 / 1e9)


def test_a_nested_or_renamed_config_and_another_name_are_the_same_model(tmp_path):
    plain = model_of(tmp_path, LLAMA)
    nested = {"architectures": ["Vision"], "text_config": LLAMA, "vision_config": {"depth": 3}}
    assert model_of(tmp_path, nested) == plain
    assert model_of(tmp_path / "other", LLAMA, "my-model.json") == plain
    assert model_of(tmp_path, LLAMA | {"architectures": ["New"], "model_type": "new"}) == plain


def test_experts_under_other_keys_are_read(tmp_path):
    sparse = LLAMA | {"moe_intermediate_size": 1024}
    ernie = sparse | {"model_type": "ernie4_5_moe", "moe_num_experts": 64, "moe_k": 6}
    qwen = sparse | {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 6}
    assert model_of(tmp_path, ernie) == model_of(tmp_path, qwen) != model_of(tmp_path, LLAMA)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"mamba_d_state": 128}, "state-space layers"),
        ({"layer_types": ["linear_attention"] * 80}, "layers of type linear_attention"),
        ({"engram_layer_ids": [1], "index_topk": 512}, "tables of n-gram embeddings"),
        ({"layer_types": ["none"] * 80}, "no layer of attention"),
        ({"index_topk": 2048}, "sparse or chunked attention"),
        ({"num_experts": 16, "num_experts_per_tok": 2}, "experts of a kind"),
        ({"ffn_moe_top_k": 4}, "experts of a kind"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "0 of 8 experts"),
        ({"hidden_act": "gelu"}, "a feed-forward block with gelu"),
    ],
)
def test_an_unknown_kind_of_layer_is_refused_by_name(tmp_path, keys, cause):
    with pytest.raises(UnsupportedModel, match=rf"\(OddForCausalLM\) has {cause}"):
        model_of(tmp_path, LLAMA | {"architectures": ["OddForCausalLM"]} | keys)


def test_an_unknown_scheme_is_refused_unless_another_precision_is_asked_for(tmp_path):
    folder = written(tmp_path, LLAMA | {"quantization_config": {"quant_method": "hqq"}})
    outcome = splitserve("plan", "--model", folder, "--device", "h100", "--workload", "100:10")
    assert outcome.code == 2 and "quantized as hqq" in outcome.err
    assert weights_gb(Spec(model=folder, device="h100", weights="fp8")) == pytest.approx(69.5, 0.01)


def test_the_kv_follows_the_weights_unless_the_engine_is_slow_at_that(tmp_path):
    def kv(**keys):
        return kv_dtype_of(Spec(model=written(tmp_path, DEEPSEEK), **keys))

    assert kv(device="h200") == kv(device="b200", backend="sglang") == "fp8"
    assert kv(device="h200", backend="sglang") == kv(device="h200", kv_dtype="bf16") == "bf16"
