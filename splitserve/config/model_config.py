"""The shape of a language model, read from its `config.json`."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from splitserve.config.families import translate
from splitserve.config.family_defaults import family_defaults, stretched
from splitserve.config.layer_sizes import MOST_LAYERS, Compression, Indexer, Recurrence, Size
from splitserve.config.spec import Count
from splitserve.errors import BadInput
from splitserve.files import check_depth, read_json_bytes

# Other names for our fields.
_ALIASES = {
    "num_local_experts": "num_routed_experts",
    "num_experts": "num_routed_experts",
    "n_routed_experts": "num_routed_experts",
    "moe_num_experts": "num_routed_experts",
    "moe_k": "num_experts_per_tok",
    "experts_per_token": "num_experts_per_tok",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_num_shared_experts": "n_shared_experts",
    "moe_layer_start_index": "first_k_dense_replace",
    "moe_layer_interval": "decoder_sparse_step",
    "num_nextn_predict_layers": "num_mtp_layers",
    "mtp_num_hidden_layers": "num_mtp_layers",
    "hidden_activation": "hidden_act",
}
# In these families every Nth layer has full attention, unless the config says otherwise.
_WINDOW_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "gemma4_text": 6, "cohere2": 4, "gpt_oss": 2}


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Fields have Hugging Face's names, where its models agree on one."""

    architectures: tuple[str, ...] = ()
    model_type: str = ""
    num_hidden_layers: Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    vocab_size: Count
    max_position_embeddings: Count = 2048  # as far as RoPE scaling stretches it
    is_context_stretched: bool = False  # beyond the number in the file
    has_vision_tower: bool = False
    tie_word_embeddings: bool = False
    bos_token_id: int | tuple[int, ...] | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None

    # Each layer's two halves, where they differ among the layers. "none" is a half left out.
    layer_types: tuple[str, ...] = ()
    mlp_layer_types: tuple[str, ...] = ()
    mlp_widths: tuple[Size, ...] = ()

    # Experts.
    num_routed_experts: Size = 0
    num_experts_per_tok: Size = 0
    moe_intermediate_size: Size = 0
    n_shared_experts: Size = 0
    shared_expert_intermediate_size: Size = 0
    moe_latent_size: Size = 0  # the experts' own width, if it is not hidden_size
    first_k_dense_replace: Size = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: Annotated[tuple[int, ...], Meta(max_length=MOST_LAYERS)] = ()

    # Multi-head latent attention (MLA).
    kv_lora_rank: Size = 0
    q_lora_rank: Size = 0
    qk_nope_head_dim: Size = 0
    qk_rope_head_dim: Size = 0
    v_head_dim: Size = 0

    # Sliding windows.
    sliding_window: Size = 0
    use_sliding_window: bool | None = None
    sliding_window_pattern: int | str = 0
    max_window_layers: Size = 28
    # The layers with no window, where their heads differ from the others'.
    num_full_heads: Size = 0
    num_full_kv_heads: Size = 0
    full_head_dim: Size = 0
    attention_k_eq_v: bool = False  # one matrix gives them both keys and values

    attn_output_gate: bool = False
    qk_norm_type: str = ""  # "per_layer" if one norm spans all heads
    recurrence: Recurrence | None = None  # of the layers of type linear_attention
    indexer: Indexer | None = None
    compression: Compression | None = None
    hc_mult: Count = 1  # residual streams, which are mixed around every block

    num_mtp_layers: Size = 0
    draft_vocab_size: Size = 0  # of an EAGLE draft model, whose head has only the common tokens
    # The config's keys that are set and that no field reads. Some tell of unknown kinds of layer.
    unread_keys: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type or "unnamed"

    @property
    def is_dense(self) -> bool:
        return not self.num_routed_experts

    @property
    def has_latent_attention(self) -> bool:
        return self.kv_lora_rank > 0

    @property
    def has_state(self) -> bool:
        """Some layers keep a recurrent state for each request, in place of KV."""
        return self.recurrence is not None and "linear_attention" in self.layer_types

    @property
    def has_sparse_attention(self) -> bool:
        """DeepSeek's, which is latent attention with an indexer."""
        return self.indexer is not None and self.has_latent_attention

    @property
    def has_block_sparse_attention(self) -> bool:
        return self.indexer is not None and self.indexer.block_size > 0

    @property
    def has_compressed_attention(self) -> bool:
        """DeepSeek V4's, or a later form of it that cannot be planned."""
        return self.compression is not None or "compress_ratios" in self.unread_keys

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_values_per_token(self) -> int:
        if self.has_latent_attention:
            return self.num_hidden_layers * (self.kv_lora_rank + self.qk_rope_head_dim)
        return 2 * self.num_hidden_layers * self.num_kv_heads * self.head_size

    def layer_type(self, layer: int) -> str:
        """A layer that drafts, past the listed ones, has full attention."""
        return self.layer_types[layer] if layer < len(self.layer_types) else "full_attention"

    def has_experts(self, layer: int) -> bool:
        if layer < len(self.mlp_layer_types):
            return not self.is_dense and self.mlp_layer_types[layer] == "sparse"
        is_sparse = layer >= self.first_k_dense_replace and layer not in self.mlp_only_layers
        return not self.is_dense and is_sparse and (layer + 1) % self.decoder_sparse_step == 0

    def window(self, layer: int) -> int | None:
        """The keys that a query sees in this layer, its own included. None if it sees all.

        With chunked attention that is the most, which a chunk's last token sees.
        """
        if not self.sliding_window or self.use_sliding_window is False:
            return None
        pattern = self.sliding_window_pattern or _WINDOW_PATTERNS.get(self.model_type)
        if layer < len(self.layer_types):
            slides = self.layer_types[layer] in ("sliding_attention", "chunked_attention")
        elif isinstance(pattern, str):  # such as LLLG, for local and global
            slides = pattern[layer % len(pattern)] == "L"
        elif pattern:
            slides = (layer + 1) % pattern != 0
        elif self.model_type.startswith(("qwen2", "qwen3")):
            slides = bool(self.use_sliding_window) and layer >= self.max_window_layers
        else:
            slides = True
        return self.sliding_window if slides else None


class UnsupportedModel(BadInput):
    """The config is sound, but its architecture or its precision is not one that we know."""


def read_model_config(source: Path) -> ModelConfig:
    """`source` is a checkpoint's folder, or a config file of any name."""
    path = config_file(source)
    keys = language_model_keys(path)
    try:
        config = msgspec.convert(_fields(dict(keys)), ModelConfig)
    except msgspec.ValidationError as error:
        names = keys.get("architectures") or [keys.get("model_type", "unnamed")]
        name = names[0] if isinstance(names, list) else names
        raise UnsupportedModel(
            f"architecture {name} in {path} is not of a known form: {error}"
        ) from error
    context = stretched(config.max_position_embeddings, keys)
    return msgspec.structs.replace(
        config,
        max_position_embeddings=context,
        is_context_stretched=context > config.max_position_embeddings,
        has_vision_tower="vision_config" in keys,
    )


def _fields(keys: dict[str, Any]) -> dict[str, Any]:
    translate(keys)
    fields = {_ALIASES.get(key, key): value for key, value in keys.items() if key in _ALIASES}
    fields |= {key: value for key, value in keys.items() if key in ModelConfig.__struct_fields__}
    read = {*fields, *_ALIASES}
    fields["unread_keys"] = [key for key, value in keys.items() if value and key not in read]
    if "moe_intermediate_size" in fields:  # a model with no dense layer may not size one
        fields.setdefault("intermediate_size", fields["moe_intermediate_size"])
    return fields


def config_file(source: Path) -> Path:
    return source if os.path.isfile(source) else source / "config.json"


def language_model_keys(path: Path) -> dict[str, Any]:
    """A config's keys that are not null, with those of a nested `text_config` laid over them.

    Those that it leaves out have their family's defaults.
    """
    outer = read_json_object(path)
    nested = outer.pop("text_config", None) or outer.pop("transformer_layer_config", None)
    tables = (outer, nested) if isinstance(nested, dict) else (outer,)
    keys = {key: value for table in tables for key, value in table.items() if value is not None}
    if outer.get("architectures"):  # the name that the user knows
        keys["architectures"] = outer["architectures"]
    defaults = family_defaults(keys.get("model_type")).items()
    return {key: value for key, value in defaults if key not in tables[-1]} | keys


def read_json_object(path: Path, fault: str = "is not a model's config") -> dict[str, Any]:
    try:
        return dict(_parsed(read_json_bytes(path)))
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} {fault}: {error}") from error


@lru_cache(maxsize=4)
def _parsed(content: bytes) -> dict[str, Any]:
    """A plan asks many times, and a config that lists each expert's precision has megabytes."""
    # Python's own parser, since the configs that it wrote may hold Infinity.
    table = msgspec.convert(json.loads(content), dict[str, Any])
    check_depth(table)
    return table
