"""From a config to layers. What is not understood is refused, and never planned as another."""

import re
from collections import Counter

from harness.plan.costs.layers.attention import Attention
from harness.plan.costs.layers.experts import Experts
from harness.plan.costs.layers.latent_attention import LatentAttention
from harness.plan.costs.layers.layer import Layer
from harness.plan.costs.layers.mlp import Mlp
from harness.plan.costs.tables.attention import Heads
from splitserve.config.model_config import ModelConfig, UnsupportedModel
from splitserve.config.quantization import Quantization
from splitserve.config.spec import KvDtype, Weights
from splitserve.errors import BadInput

Layers = tuple[tuple[int, Layer], ...]  # how many of each

# Each family spells its experts in its own way, so only these are read. A dense model may have any
# name, as long as its config shows no sign of another kind of layer.
_SPARSE_FAMILIES = {
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "ernie4_5_moe", "glm4_moe", "gpt_oss", "mixtral"),
    *("granitemoe", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"),
}
_UNGATED_FAMILIES = {"apertus", "arcee", "gpt_neox", "nemotron", "persimmon", "phi", "starcoder2"}
_GATED_ACTIVATIONS = {"silu", "swish", "swiglu"}
_OTHER_LAYERS = {
    "state-space layers": r"mamba|^ssm|^state_size|conv_kernel|conv1d|conv_L|lru_width",
    "linear attention": r"^linear_|full_attention_interval|lightning|attn_type_list",
    "sparse or chunked attention": r"^index_|sparse_attention|attention_chunk_size|blocksparse",
    "cross-attention": r"cross_att|is_encoder_decoder",
    "layers of several shapes": (
        r"hybrid_|block_configs|block_type|attn_layer_|full_attn_idxs|kv_shared|^use_cla$"
        r"|global_head_dim|per_layer_input|^swa_"
    ),
}
_EXPERT_KEYS = r"expert|(^|_)moe(_|$)"


def check_architecture(name: str, config: ModelConfig) -> None:
    if unknown := _unknown_part(config):
        raise UnsupportedModel(
            f"{name} ({config.architecture}) has {unknown}, which cannot be planned: "
            "docs/cost-model.md lists the layers that can"
        )


def _unknown_part(config: ModelConfig) -> str | None:
    for kind, pattern in _OTHER_LAYERS.items():
        if key := _first_key(config, pattern):
            return f"{kind} ({key})"
    if kinds := sorted({*config.layer_types} - {"full_attention", "sliding_attention"}):
        return f"layers of type {kinds[0]}"
    family = config.model_type
    if family not in _SPARSE_FAMILIES and (not config.is_dense or _first_key(config, _EXPERT_KEYS)):
        return "experts of a kind that is not known"
    if not config.is_dense and not 0 < config.num_experts_per_tok <= config.num_routed_experts:
        return f"{config.num_experts_per_tok} of {config.num_routed_experts} experts for a token"
    if config.has_latent_attention and not (config.qk_nope_head_dim and config.v_head_dim):
        return "latent attention with heads of no stated size"
    if not config.head_size:
        return "more attention heads than its hidden_size"
    is_gated = config.hidden_act in _GATED_ACTIVATIONS or family.startswith("gemma")
    if not is_gated and family not in _UNGATED_FAMILIES:
        return f"a feed-forward block with {config.hidden_act}"
    return None


def _first_key(config: ModelConfig, pattern: str) -> str | None:
    return next((key for key in config.unread_keys if re.search(pattern, key)), None)


def usual_quantization(config: ModelConfig, weights: Weights) -> Quantization:
    """What published checkpoints of this precision leave in 16 bits, for one that is not at hand.

    These are gpt-oss's for mxfp4, and NVIDIA's DeepSeek-V3.1's for nvfp4 with latent attention.
    """
    if weights == "mxfp4":
        return Quantization(weights, ("self_attn", "shared_experts"))
    if weights == "nvfp4" and config.has_latent_attention:
        return Quantization(weights, ("q_b_proj", f"layers.{config.num_hidden_layers}"))
    return Quantization(weights, has_block_scales=weights == "fp8" and not config.is_dense)


def layers_of(
    config: ModelConfig, quantization: Quantization, kv_dtype: KvDtype, indices: range
) -> Layers:
    """Indices past the last hidden layer are those of multi-token prediction."""
    if quantization.weights == "mxfp4" and config.is_dense:
        raise BadInput(
            f"mxfp4 is planned only for experts, and {config.architecture} has none: "
            "use --weights nvfp4, fp8 or bf16"
        )
    counts: Counter[Layer] = Counter()
    for index in indices:
        counts[_attention(config, quantization, kv_dtype, index)] += 1
        counts[_feed_forward(config, quantization, index)] += 1
    return tuple((count, layer) for layer, count in counts.items())


def _dense_weights(quantization: Quantization, index: int, module: str) -> Weights:
    """No engine's tables have a dense GEMM in mxfp4."""
    weights = quantization.weights_of(f"model.layers.{index}.{module}")
    return "bf16" if weights == "mxfp4" else weights


def _attention(
    config: ModelConfig, quantization: Quantization, kv_dtype: KvDtype, index: int
) -> Layer:
    query = "q_b_proj" if config.has_latent_attention else "q_proj"
    precisions = (
        _dense_weights(quantization, index, f"self_attn.{query}"),
        _dense_weights(quantization, index, "self_attn.o_proj"),
        quantization.has_block_scales,
        kv_dtype,
    )
    if config.has_latent_attention:
        return LatentAttention(
            config.hidden_size,
            config.num_attention_heads,
            config.q_lora_rank,
            config.kv_lora_rank,
            config.qk_nope_head_dim,
            config.qk_rope_head_dim,
            config.v_head_dim,
            *precisions,
        )
    heads = Heads(config.num_attention_heads, config.num_kv_heads, config.head_size)
    return Attention(config.hidden_size, heads, config.window(index), *precisions)


def _feed_forward(config: ModelConfig, quantization: Quantization, index: int) -> Layer:
    def mlp(inner_width: int, module: str) -> Mlp:
        weights = _dense_weights(quantization, index, f"{module}.up_proj")
        is_gated = config.model_type not in _UNGATED_FAMILIES
        return Mlp(config.hidden_size, inner_width, weights, blocks, is_gated)

    blocks = quantization.has_block_scales
    if not config.has_experts(index):
        return mlp(config.intermediate_size, "mlp")
    inner_width = config.moe_intermediate_size or config.intermediate_size
    shared_width = config.shared_expert_intermediate_size or config.n_shared_experts * inner_width
    return Experts(
        width=config.hidden_size,
        inner_width=inner_width,
        num_experts=config.num_routed_experts,
        num_chosen=config.num_experts_per_tok,
        weights=quantization.weights_of(f"model.layers.{index}.mlp.experts.0.up_proj"),
        has_block_scales=blocks,
        shared=mlp(shared_width, "mlp.shared_experts") if shared_width else None,
    )
