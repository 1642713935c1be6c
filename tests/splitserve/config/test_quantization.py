import json

import pytest

from splitserve.config.model_config import UnsupportedModel
from splitserve.config.quantization import BF16, Precision, Quantization, read_quantization
from splitserve.errors import BadInput


def compressed(kind, bits, inputs=True, **more):
    values = {"type": kind, "num_bits": bits, **more}
    group = {"weights": values, "input_activations": values if inputs else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def read(folder, content, name="config.json"):
    (folder / name).write_text(json.dumps(content))
    return read_quantization(folder)


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ({}, "bf16"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, "fp8"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "nvfp4"),
        ({"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}, "mxfp4"),
        ({"quantization_config": compressed("float", 8)}, "fp8"),
        ({"quantization_config": compressed("float", 4, group_size=16)}, "nvfp4"),
        ({"compression_config": compressed("int", 8)}, "int8"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "int4"),
        ({"quantization_config": compressed("int", 4, False, group_size=32)}, "int4"),
        ({"quantization_config": compressed("float", 8, group_size=32)}, "mxfp8"),
        ({"quantization_config": {"quant_method": "mxfp8", "weight_block_size": [1, 32]}}, "mxfp8"),
        ({"torch_dtype": "float8_e4m3fn"}, "fp8"),
    ],
)
def test_each_usual_record_is_read(tmp_path, config, weights):
    assert read(tmp_path, config).weights == weights


def test_model_optimizers_file_comes_first_and_may_quantize_only_the_kv(tmp_path):
    read(tmp_path, {"quantization_config": {"quant_method": "fp8"}})
    only_kv = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert read(tmp_path, only_kv, "hf_quant_config.json") == Quantization(has_fp8_kv=True)


@pytest.mark.parametrize(
    ("name", "content", "scheme"),
    [
        ("config.json", {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq of 3"),
        ("config.json", {"quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
        ("config.json", {"quantization_config": compressed("int", 8, False)}, "w-int8 a-16"),
        ("config.json", {"quantization": {"bits": 4}}, "mlx"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "w4a8_awq"),
        ("quantize_config.json", {"bits": 8}, "gptq of 8 bits"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, name, content, scheme):
    with pytest.raises(UnsupportedModel, match=scheme):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("pattern", "is_kept"),
    [
        ("mlp", True),
        ("model.layers.12.*", True),
        ("model.language_model.layers.12.mlp*", True),
        ("re:.*gate_proj$", True),
        ("mlp.gate", False),
        ("model.layers.1", False),
        ("*.mlp.gate", False),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_modules_name(pattern, is_kept):
    quantization = Quantization("fp8", Precision("fp8"), ((BF16, (pattern,)),))
    found = quantization.precision_of("model.layers.12.mlp.gate_proj").weights
    assert found == ("bf16" if is_kept else "fp8")


def test_a_broken_pattern_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="names its unquantized modules wrongly"):
        read(tmp_path, {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}})
