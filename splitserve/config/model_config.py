"""The shape of a dense Llama-like model, read from its `config.json`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from splitserve.config.spec import Count
from splitserve.errors import BadInput


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Fields have Hugging Face's names."""

    architectures: tuple[str, ...] = ()
    model_type: str = ""
    num_hidden_layers: Count
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    vocab_size: Count
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    num_local_experts: int | None = None
    num_experts: int | None = None
    n_routed_experts: int | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type or "unnamed"

    @property
    def is_dense(self) -> bool:
        return not (self.num_local_experts or self.num_experts or self.n_routed_experts)

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_kv_heads * self.head_size


class UnsupportedModel(BadInput):
    """The config is sound, but is not that of a Llama-like model."""


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        # Python's own parser, since the configs that it wrote may hold Infinity.
        raw = msgspec.convert(json.loads(path.read_bytes()), dict)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a model's config: {error}") from error
    try:
        return msgspec.convert(raw, ModelConfig)
    except msgspec.ValidationError as error:
        names = raw.get("architectures") or [raw.get("model_type", "unnamed")]
        name = names[0] if isinstance(names, list) else names
        raise UnsupportedModel(
            f"architecture {name} in {path} is not Llama-like: {error}"
        ) from error
