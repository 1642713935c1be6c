"""A Llama checkpoint that the engine can run. Anything else is refused here, by name."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from splitserve.config.model_config import ModelConfig, UnsupportedModel, read_model_config
from splitserve.engine.rope import inverse_frequencies
from splitserve.engine.tensor_files import ITEM_BYTES, StoredTensor, find_tensors
from splitserve.errors import BadInput

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
_HEAD = "lm_head.weight"
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    inverse_frequencies: list[float]

    @property
    def head(self) -> StoredTensor:
        return self.tensors.get(_HEAD, self.tensors[EMBEDDING])

    def layer(self, index: int, name: str) -> StoredTensor:
        return self.tensors[f"model.layers.{index}.{name}.weight"]

    def digest(self, arithmetic: str) -> str:
        """Covers all that decides the KV: weights, shape, and how the runner computes."""
        config = self.config
        digest = hashlib.sha256(
            msgspec.json.encode([arithmetic, config.rms_norm_eps, self.inverse_frequencies])
        )
        for name, tensor in sorted(self.tensors.items()):
            digest.update(msgspec.json.encode([name, tensor.dtype, tensor.shape]))
            for start in range(0, tensor.num_bytes, _PIECE_BYTES):
                digest.update(read_bytes(tensor, start, start + _PIECE_BYTES))
        return digest.hexdigest()[:32]


def read_bytes(tensor: StoredTensor, start: int = 0, stop: int | None = None) -> bytearray:
    """Read rather than mapped, so that the file adds nothing to the worker's memory."""
    stop = tensor.num_bytes if stop is None else min(stop, tensor.num_bytes)
    content = bytearray(stop - start)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start)
            if file.readinto(content) != len(content):
                raise BadInput(f"{tensor.path} was cut short while it was being read")
    except OSError as error:
        raise BadInput(f"cannot read {tensor.path}: {error.strerror}") from error
    return content


def open_checkpoint(folder: Path) -> Checkpoint:
    config = read_model_config(folder)
    check_architecture(config)
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    found = {k: v for k, v in find_tensors(folder).items() if not k.endswith(".inv_freq")}
    tensors = {}
    for name, shape in _shapes(config, with_head=_HEAD in found or not config.tie_word_embeddings):
        tensor = found.pop(name, None)
        if tensor is None:
            raise BadInput(f"the checkpoint in {folder} lacks the tensor {name}")
        if tensor.dtype not in ITEM_BYTES:
            raise UnsupportedModel(
                f"{name} in {tensor.path} is {tensor.dtype}; "
                "the embedded engine reads BF16, F16 and F32"
            )
        if tensor.shape != shape:
            raise BadInput(
                f"{name} in {tensor.path} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        tensors[name] = tensor
    if found:
        raise UnsupportedModel(
            f"the checkpoint in {folder} has the tensor {min(found)}, "
            "which is no part of the Llama that its config.json describes"
        )
    return Checkpoint(config, tensors, inverse_frequencies(config))


def check_architecture(config: ModelConfig) -> None:
    if config.architecture not in ("LlamaForCausalLM", "LLaMAForCausalLM", "llama"):
        raise UnsupportedModel(
            f"the embedded engine runs LlamaForCausalLM, not the architecture "
            f"{config.architecture}; on GPUs, use --backend trtllm"
        )
    method = (config.quantization_config or {}).get("quant_method", "quantization_config")
    features = {
        f"quantized checkpoints ({method})": bool(config.quantization_config),
        "mixtures of experts": not config.is_dense,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        f"hidden_act {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"a head_dim of {config.head_size}": config.head_size % 2 == 1 or config.head_size == 0,
        f"{config.num_attention_heads} attention heads over {config.num_kv_heads} KV heads": (
            config.num_attention_heads % config.num_kv_heads != 0
        ),
        f"an rms_norm_eps of {config.rms_norm_eps}": not 0 <= config.rms_norm_eps < 1,
    }
    for feature, is_used in features.items():
        if is_used:
            raise UnsupportedModel(f"the embedded engine does not support {feature}")


def _shapes(config: ModelConfig, *, with_head: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, mlp = config.hidden_size, config.intermediate_size
    q_width = config.num_attention_heads * config.head_size
    kv_width = config.num_kv_heads * config.head_size
    yield EMBEDDING, (config.vocab_size, width)
    yield FINAL_NORM, (width,)
    if with_head:
        yield _HEAD, (config.vocab_size, width)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (q_width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, q_width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    for index in range(config.num_hidden_layers):
        for name, shape in layer.items():
            yield f"model.layers.{index}.{name}.weight", shape
