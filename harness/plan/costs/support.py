"""What is not understood in a config is refused by name, and never planned as something else."""

import re

from splitserve.config.model_config import ModelConfig, UnsupportedModel

# Each family spells its experts in its own way, so only these are read. A dense model may have any
# name, as long as its config shows no sign of another kind of layer.
_SPARSE_FAMILIES = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2", "kimi_linear"),
    *("ernie4_5_moe", "gemma4", "glm4_moe", "glm_moe_dsa", "glm5_next", "gpt_oss", "granitemoe"),
    *("llama4", "mimo_v2_flash", "minimax_m2", "minimax_m3", "mixtral", "nemotron_h", "olmoe"),
    *("phimoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "qwen3_5_moe"),
    *("step3p5", "step3p7"),
}
UNGATED_FAMILIES = {
    *("apertus", "arcee", "gpt_neox", "nemotron", "nemotron_h", "persimmon", "phi", "starcoder2"),
}
_GATED_ACTIVATIONS = {"silu", "swish", "swiglu", "swigluoai", "situ"}
_OTHER_LAYERS = {
    "tables of n-gram embeddings": r"^engram_",
    "layers that share their KV": r"kv_shared|^kv_source|^use_cla$",
    "an embedding for each layer": r"^hidden_size_per_layer_input",
    "state-space layers of a kind that is not known": (
        r"mamba|^ssm|^state_size|conv_kernel|conv1d|conv_L|lru_width"
    ),
    "linear attention of a kind that is not known": (
        r"^linear_|full_attention_interval|lightning|attn_type_list"
    ),
    "sparse or chunked attention of a kind that is not known": (
        r"^index_|sparse_attention|attention_chunk_size|blocksparse|^compress_rat"
    ),
    "cross-attention": r"cross_att|is_encoder_decoder",
    "layers of several shapes": (
        r"hybrid_|block_configs|block_type|attn_layer_|full_attn_idxs|global_head_dim|^swa_"
        r"|per_layer_config|attention_other_setting"
    ),
}
_EXPERT_KEYS = r"expert|(^|_)moe(_|$)"


def check_architecture(name: str, config: ModelConfig) -> None:
    if unknown := _unknown_part(config):
        raise UnsupportedModel(
            f"{name} ({config.architecture}) has {unknown}, which cannot be planned: "
            "docs/models.md lists the layers that can"
        )


def _unknown_part(config: ModelConfig) -> str | None:
    for kind, pattern in _OTHER_LAYERS.items():
        if key := _first_key(config, pattern):
            return f"{kind} ({key})"
    family = config.model_type.removesuffix("_text")
    if family not in _SPARSE_FAMILIES and (not config.is_dense or _first_key(config, _EXPERT_KEYS)):
        return f"experts of a kind that is not known (model_type {config.model_type or 'unnamed'})"
    if not config.is_dense and not 0 < config.num_experts_per_tok <= config.num_routed_experts:
        return f"{config.num_experts_per_tok} of {config.num_routed_experts} experts for a token"
    is_gated = config.hidden_act in _GATED_ACTIVATIONS or family.startswith("gemma")
    if not is_gated and family not in UNGATED_FAMILIES:
        return f"a feed-forward block with {config.hidden_act}"
    return _unknown_layer(config)


def _unknown_layer(config: ModelConfig) -> str | None:
    attending = {"full_attention", "sliding_attention", "chunked_attention"}
    attending |= {"block_sparse_attention"} if config.has_block_sparse_attention else set()
    known = attending | {"none"} | ({"linear_attention"} if config.recurrence else set())
    unknown = {*config.layer_types} - known | {*config.mlp_layer_types} - {
        "dense",
        "sparse",
        "none",
    }
    if unknown:
        return f"layers of type {min(unknown)}"
    count = config.num_hidden_layers
    if not any(config.layer_type(index) in attending for index in range(count)):
        return "no layer of attention"
    if config.compression and not any(config.compression.ratios[:count]):
        return "compressed attention with no layer that compresses"
    if config.has_latent_attention and not (config.qk_nope_head_dim and config.v_head_dim):
        return "latent attention with heads of no stated size"
    if config.indexer and not (
        config.has_sparse_attention or config.has_block_sparse_attention or config.compression
    ):
        return "an indexer without latent attention"
    return None if config.head_size else "more attention heads than its hidden_size"


def _first_key(config: ModelConfig, pattern: str) -> str | None:
    return next((key for key in config.unread_keys if re.search(pattern, key)), None)
