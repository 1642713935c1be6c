"""The architectures that the embedded engine runs, and their tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from splitserve.config.model_config import ModelConfig, UnsupportedModel

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")


class Architecture(NamedTuple):
    """How a family differs from Llama."""

    has_qkv_bias: bool = False
    has_qk_norm: bool = False  # an RMS norm over each head of queries and keys, before RoPE
    has_windows: bool = False


_ARCHITECTURES = {
    "Llama": Architecture(),
    "Mistral": Architecture(has_windows=True),
    "Qwen2": Architecture(has_qkv_bias=True, has_windows=True),
    "Qwen3": Architecture(has_qk_norm=True, has_windows=True),
}


def architecture_of(config: ModelConfig) -> Architecture:
    for name, architecture in _ARCHITECTURES.items():
        if config.architecture.lower().removesuffix("forcausallm") == name.lower():
            return architecture
    raise UnsupportedModel(
        f"the embedded engine runs dense {', '.join(_ARCHITECTURES)} models, not the architecture "
        f"{config.architecture}; on GPUs, use --backend trtllm"
    )


def check_architecture(config: ModelConfig) -> None:
    if not config.is_dense:
        raise UnsupportedModel(
            f"the embedded engine does not support mixtures of experts ({config.architecture}); "
            "on GPUs, use --backend trtllm"
        )
    architecture = architecture_of(config)
    method = (config.quantization_config or {}).get("quant_method", "quantization_config")
    features = {
        f"quantized checkpoints ({method})": bool(config.quantization_config),
        # Qwen2 has its three biases whatever this key says.
        "attention_bias": config.attention_bias and not architecture.has_qkv_bias,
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


def windows(config: ModelConfig) -> list[int | None]:
    """For each layer, the keys that a token sees, its own included. None is all before it."""
    has_windows = architecture_of(config).has_windows
    return [config.window(i) if has_windows else None for i in range(config.num_hidden_layers)]


def in_layer(index: int, part: str, kind: str = "weight") -> str:
    return f"model.layers.{index}.{part}.{kind}"


def tensor_shapes(config: ModelConfig, *, with_head: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    architecture = architecture_of(config)
    width, mlp = config.hidden_size, config.intermediate_size
    q_width = config.num_attention_heads * config.head_size
    kv_width = config.num_kv_heads * config.head_size
    yield EMBEDDING, (config.vocab_size, width)
    yield FINAL_NORM, (width,)
    if with_head:
        yield HEAD, (config.vocab_size, width)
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
    if architecture.has_qk_norm:
        layer |= dict.fromkeys(QK_NORMS, (config.head_size,))
    for index in range(config.num_hidden_layers):
        for part, shape in layer.items():
            yield in_layer(index, part), shape
            if architecture.has_qkv_bias and part in QKV:
                yield in_layer(index, part, "bias"), shape[:1]
