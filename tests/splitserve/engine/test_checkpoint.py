"""What is refused, and with which words."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from splitserve.config.model_config import read_model_config
from splitserve.config.spec import Spec
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.load import (
    check_embedded,
    check_supported,
    kv_bytes_per_token,
    load_runner,
    read_vocab_size,
)
from splitserve.errors import BadInput
from tests.splitserve.engine.checkpoints import LLAMA3_ROPE
from tests.tiny_model import write_tiny_model

NORM = "model.norm.weight"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def configure(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(model, weights="bf16", cuda=False):
    with pytest.raises(BadInput) as caught:
        check_supported(model, weights, cuda=cuda)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "lacks the tensor model.layers.0.self_attn.q_p"),
        ({"architectures": ["MixtralForCausalLM"], "num_local_experts": 8}, "mixtures of experts"),
        ({"architectures": ["GPT2LMHeadModel"], "hidden_size": None}, "GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "over 3 KV heads"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"intermediate_size": 96}, "config.json implies [96, 64]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(model, changes, named):
    configure(model, **changes)
    assert named in refusal(model)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:100], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content + b"\0", "damaged"),
        (lambda content: content.replace(b"{", b"[", 1), "damaged header"),
        (lambda content: content.replace(b"[320,64]", b"[321,64]", 1), "offset"),
        (lambda content: content.replace(b"F32", b"I32", 1), "is I32"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(model, damage, named):
    path = model / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert named in refusal(model)
    assert str(path) in refusal(model)


def test_a_changed_header_is_read_or_refused(model):
    path = model / "model.safetensors"
    content = path.read_bytes()
    expected = {name: tensor.shape for name, tensor in open_checkpoint(model).tensors.items()}

    @given(st.integers(0, int.from_bytes(content[:8], "little")), st.binary(min_size=1, max_size=3))
    def check(place, junk):
        path.write_bytes(content[:place] + junk + content[place + len(junk) :])
        with suppress(BadInput):
            tensors = open_checkpoint(model).tensors
            assert {name: tensor.shape for name, tensor in tensors.items()} == expected

    check()


@pytest.mark.parametrize(
    ("index", "named"),
    [
        (None, "convert pytorch_model.bin"),
        ("{", "is damaged"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors: No such file"),
        ('{"weight_map": {"a": "../other"}}', "not a file beside it"),
    ],
)
def test_missing_shards_are_named(model, index, named):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    if index:
        (model / "model.safetensors.index.json").write_text(index)
    assert named in refusal(model)


def test_weights_that_the_device_lacks_are_refused(tiny_model):
    assert "use --weights bf16 or int8" in refusal(tiny_model, "nvfp4")
    assert "no int8 weights on a GPU" in refusal(tiny_model, "int8", cuda=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"weights": "mxfp4"}, "no mxfp4 weights on a CPU"),
        ({"weights": "fp8", "device": "h100"}, "no fp8 weights on a GPU"),
        ({"kv_dtype": "fp8"}, "no --kv-dtype fp8"),
        ({"kv_dtype": "fp8", "device": "h100"}, "no --kv-dtype fp8"),
        ({"speculation": "mtp2"}, "no --speculation mtp2"),
        ({"host_cache_gb": 4}, "no --host-cache-gb"),
    ],
)
def test_options_that_the_engine_lacks_are_refused_by_name(tiny_model, options, named):
    with pytest.raises(BadInput, match=named):
        check_embedded(Spec(backend="embedded", **options), read_model_config(tiny_model))


def test_an_emulation_needs_only_the_vocabulary_of_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text", "vocab_size": 300}')
    assert read_vocab_size(tmp_path) == 300


def test_both_spellings_of_rope_scaling_agree(model):
    plain = open_checkpoint(model).inverse_frequencies
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    configure(model, rope_scaling=scaling, rope_theta=LLAMA3_ROPE["rope_theta"])
    old = open_checkpoint(model).inverse_frequencies
    configure(model, rope_scaling=None, rope_theta=1.0, rope_parameters=LLAMA3_ROPE)
    assert open_checkpoint(model).inverse_frequencies == old != plain


def test_the_digest_follows_the_weights_and_not_the_folder(model, tmp_path):
    digest = open_checkpoint(model).digest("")
    assert open_checkpoint(write_tiny_model(tmp_path / "copy")).digest("") == digest
    tensors = load_file(model / "model.safetensors")
    tensors[NORM][-1] = np.nextafter(tensors[NORM][-1], np.float32(2))
    save_file(tensors, model / "model.safetensors")
    assert open_checkpoint(model).digest("") != digest


@pytest.mark.parametrize("kv_dtype", [None, "bf16"])
def test_the_predicted_size_of_a_block_is_the_real_one(odd_model, kv_dtype):
    runner = load_runner(odd_model, weights="bf16", num_blocks=2, block_size=7, kv_dtype=kv_dtype)
    token_bytes = kv_bytes_per_token(read_model_config(odd_model), cuda=False, kv_dtype=kv_dtype)
    assert runner.kv.block_bytes == 7 * token_bytes
