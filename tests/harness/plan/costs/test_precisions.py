"""Checkpoints in int4, mxfp8 and several precisions, and EAGLE's draft models."""

import numpy as np
import pytest

from harness.plan.costs.steady import MeanRequest
from harness.plan.from_spec.machines import machine_for, weights_gb
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepWork
from tests.harness.plan.costs.configs import LLAMA, published, written

LAYERS, VOCABULARY = 68.45e9, 2 * 32000 * 8192  # Llama 2 70B's parameters


def step_ms(spec, work):
    layout, request = parse_layout("1A"), MeanRequest.of(np.array([1000]), np.array([100]))
    return machine_for(spec).costs(layout, layout.decode, request).step_ms(work)


@pytest.mark.parametrize(
    ("record", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4.5),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, 4),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, 8.25),
    ],
)
def test_scales_count_in_the_weights(tmp_path, record, bits):
    spec = Spec(model=written(tmp_path, LLAMA | {"quantization_config": record}), device="h100")
    assert 1e9 * weights_gb(spec) == pytest.approx(LAYERS * bits / 8 + 2 * VOCABULARY, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "weights", "kind", "precision"),
    [
        ("DeepSeek-V4-Pro", "mxfp4", "mxfp4", "fp8"),
        ("DeepSeek-V4-Pro-NVFP4", "nvfp4", "nvfp4", "fp8"),
        ("Kimi-K2.5", "int4", "int4", "bf16"),
        ("Qwen3.5-397B-A17B-NVFP4", "nvfp4", "nvfp4", "bf16"),
        ("MiniMax-M3-NVFP4", "nvfp4", "nvfp4", "mxfp8"),
    ],
)
def test_a_mixed_checkpoints_experts_and_the_rest_each_have_their_own(
    name, weights, kind, precision
):
    machine = machine_for(Spec(model=published(name), device="b200"))
    experts, (_, first) = machine.model.experts, machine.model.hidden[0]
    assert (machine.weights, experts.weights) == (weights, kind)
    assert first.matrices(1)[0].precision.weights == experts.shared.precision.weights == precision


def test_nvfp4_with_16_bit_inputs_needs_no_4_bit_arithmetic():
    assert machine_for(Spec(model=published("Qwen3.6-27B-NVFP4"), device="h100")).weights == "nvfp4"
    with pytest.raises(BadInput, match="h100 cannot compute with nvfp4"):
        machine_for(Spec(model=published("Qwen3.5-122B-A10B-NVFP4"), device="h100"))


def test_int4_speeds_up_a_small_step_and_not_a_large_one():
    def ratio(work):
        narrow, wide = (
            step_ms(Spec(model="llama2-70b", device="b200", weights=each), work)
            for each in ("int4", "bf16")
        )
        return narrow / wide

    assert 0.26 < ratio(StepWork(num_decodes=1)) < 0.5
    assert 0.95 < ratio(StepWork(8192)) < 1.05


def test_an_eagle_draft_is_its_own_config_or_else_the_usual_layer(tmp_path):
    def added(**keys):
        plain = Spec(model="llama2-70b", device="b200")
        drafting = Spec(model="llama2-70b", device="b200", speculation="eagle3", **keys)
        work = StepWork(num_decodes=8)
        assert 1.02 < step_ms(drafting, work) / step_ms(plain, work) < 1.6
        return 1e9 * (weights_gb(drafting) - weights_gb(plain)) / 2

    def parameters(inner_width, vocabulary):
        attention = 2 * 8192 * (8192 + 2 * 1024) + 8192 * 8192
        return attention + 3 * 8192 * (inner_width + 8192) + vocabulary * 8192

    layer = LLAMA | {"num_hidden_layers": 1}
    assert added() == pytest.approx(parameters(3 * 8192, 32000))
    for config in (layer, {"transformer_layer_config": layer}):
        folder = written(tmp_path, config | {"draft_vocab_size": 8000})
        assert added(draft_model=folder) == pytest.approx(parameters(28672, 8000))
    with pytest.raises(BadInput, match="missing"):
        added(draft_model=str(tmp_path / "missing"))
