"""From a config and a checkpoint's precisions to layers."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from harness.plan.costs.layers.attention import Attention
from harness.plan.costs.layers.experts import Experts
from harness.plan.costs.layers.latent_attention import LatentAttention
from harness.plan.costs.layers.layer import Layer
from harness.plan.costs.layers.mlp import Mlp
from harness.plan.costs.layers.recurrent import Recurrent
from harness.plan.costs.layers.sparse_attention import SparseAttention
from harness.plan.costs.layers.sparse_shapes import V4_KINDS, Kind, Precisions, sparse_shape
from harness.plan.costs.layers.streams import Streams
from harness.plan.costs.support import UNGATED_FAMILIES
from harness.plan.costs.tables.attention import Heads
from splitserve.config.model_config import ModelConfig
from splitserve.config.quantization import BF16, BLOCK_FP8, USUAL_BLOCK, Precision, Quantization
from splitserve.config.spec import KvDtype, Weights
from splitserve.errors import BadInput

Layers = tuple[tuple[int, Layer], ...]  # how many of each


class _Names(NamedTuple):
    """The paths of a family's modules in its checkpoints. One matrix stands for each block."""

    layers: str = "model.layers"
    drafts: str | None = None  # None if they follow the other layers
    query: str = "self_attn.q_proj"
    latent_query: str = "self_attn.q_b_proj"
    output: str = "self_attn.o_proj"
    indexer: str = "self_attn.indexer.wq_b"
    state_input: str = "self_attn.q_proj"
    state_output: str = "self_attn.o_proj"
    mlp: str = "mlp.up_proj"
    expert: str = "mlp.experts.0.up_proj"
    shared: str = "mlp.shared_experts.up_proj"


_MIXTRAL = _Names(
    expert="block_sparse_moe.experts.0.w3", shared="block_sparse_moe.shared_experts.up_proj"
)
_QWEN = _Names(
    drafts="mtp.layers",
    state_input="linear_attn.in_proj_qkv",
    state_output="linear_attn.out_proj",
    shared="mlp.shared_expert.up_proj",
)
_STEP = _Names(expert="moe.up_proj", shared="share_expert.up_proj")
_FAMILY_NAMES = {
    **dict.fromkeys(("mixtral", "phimoe", "minimax_m2", "minimax_m3", "kimi_linear"), _MIXTRAL),
    **dict.fromkeys(("qwen2_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("step3p5", "step3p7"), _STEP),
    "qwen3_next": _QWEN._replace(state_input="linear_attn.in_proj_qkvz"),
    "gemma4": _Names(expert="experts.0.up_proj", shared="mlp.up_proj"),
    "llama4": _Names(
        mlp="feed_forward.up_proj",
        expert="feed_forward.experts.0.up_proj",
        shared="feed_forward.shared_expert.up_proj",
    ),
    "deepseek_v4": _Names(
        layers="layers",
        drafts="mtp",
        query="attn.wq_b",
        output="attn.wo_b",
        indexer="attn.indexer.wq_b",
        expert="ffn.experts.0.w3",
        shared="ffn.shared_experts.w3",
    ),
    "nemotron_h": _Names(
        layers="backbone.layers",
        drafts="mtp.layers",
        query="mixer.q_proj",
        output="mixer.o_proj",
        state_input="mixer.in_proj",
        state_output="mixer.out_proj",
        mlp="mixer.up_proj",
        expert="mixer.experts.0.up_proj",
        shared="mixer.shared_experts.up_proj",
    ),
}


def usual_quantization(config: ModelConfig, weights: Weights) -> Quantization:
    """What published checkpoints of this precision leave in 16 bits, for one that is not at hand.

    mxfp4 is only ever the experts'. The nvfp4 with latent attention is NVIDIA's DeepSeek-V3.1's.
    """
    if weights == "mxfp4":
        others = BLOCK_FP8 if config.has_compressed_attention else BF16
        experts = (_names_of(config).expert,)
        return Quantization(weights, others, ((Precision(weights), experts),))
    if weights == "nvfp4" and config.has_latent_attention:
        kept = ("q_b_proj", "indexer", f"layers.{config.num_hidden_layers}")
        return Quantization(weights, Precision(weights), ((BF16, kept),))
    has_blocks = weights == "int4" or (weights == "fp8" and not config.is_dense)
    return Quantization(weights, Precision(weights, USUAL_BLOCK * has_blocks))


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
        block = _Block(config, quantization, kv_dtype, index)
        streams = Streams(config.hidden_size, config.hc_mult) if config.hc_mult > 1 else None
        counts.update(filter(None, (block.mixer(), block.feed_forward(), streams)))
    return tuple((count, layer) for layer, count in counts.items())


def _names_of(config: ModelConfig) -> _Names:
    return _FAMILY_NAMES.get(config.model_type.removesuffix("_text"), _Names())


@dataclass(frozen=True)
class _Block:
    """The two halves of one of a model's layers."""

    config: ModelConfig
    quantization: Quantization
    kv_dtype: KvDtype
    index: int

    def mixer(self) -> Layer | None:
        config, names, kind = self.config, self._names, self.config.layer_type(self.index)
        if kind == "none":
            return None
        if kind == "linear_attention" and config.recurrence:
            ends = self._dense(names.state_input), self._dense(names.state_output)
            return Recurrent(config.hidden_size, config.recurrence, *ends)
        inputs = self._dense(names.latent_query if config.has_latent_attention else names.query)
        output = self._dense(names.output)
        if sparse := self._sparse_kind():
            precisions = Precisions(inputs, output, self._dense(names.indexer), self.kv_dtype)
            return SparseAttention(sparse_shape(config, sparse, precisions))
        if not config.has_latent_attention:
            return self._attention(inputs, output)
        return LatentAttention(
            config.hidden_size,
            config.num_attention_heads,
            config.q_lora_rank,
            config.kv_lora_rank,
            config.qk_nope_head_dim,
            config.qk_rope_head_dim,
            config.v_head_dim,
            config.attn_output_gate,
            inputs,
            output,
            self.kv_dtype,
        )

    def feed_forward(self) -> Layer | None:
        config, index, names = self.config, self.index, self._names
        width, is_gated = config.hidden_size, config.model_type not in UNGATED_FAMILIES
        if config.mlp_layer_types[index : index + 1] == ("none",):
            return None
        if not config.has_experts(index):
            inner_width = sum(config.mlp_widths[index : index + 1]) or config.intermediate_size
            return Mlp(width, inner_width, self._dense(names.mlp), is_gated)
        inner_width = config.moe_intermediate_size or config.intermediate_size
        shared = config.shared_expert_intermediate_size or config.n_shared_experts * inner_width
        return Experts(
            model_width=width,
            width=config.moe_latent_size or width,
            inner_width=inner_width,
            num_experts=config.num_routed_experts,
            num_chosen=config.num_experts_per_tok,
            precision=self._precision(names.expert),
            is_gated=is_gated,
            shared=Mlp(width, shared, self._dense(names.shared), is_gated) if shared else None,
        )

    def _sparse_kind(self) -> Kind | None:
        config, index = self.config, self.index
        if config.compression:
            return V4_KINDS[sum(config.compression.ratios[index : index + 1])]
        if config.indexer and config.has_sparse_attention:
            return "dsa_skip_indexer" if index in config.indexer.shared_layers else "dsa"
        return "msa" if config.layer_type(index) == "block_sparse_attention" else None

    def _attention(self, inputs: Precision, output: Precision) -> Attention:
        config, window = self.config, self.config.window(self.index)
        heads = Heads(config.num_attention_heads, config.num_kv_heads, config.head_size)
        if window is None:
            full = (config.num_full_heads, config.num_full_kv_heads, config.full_head_dim)
            heads = Heads(*(own or usual for own, usual in zip(full, heads, strict=True)))
        return Attention(
            width=config.hidden_size,
            heads=heads,
            value_size=config.v_head_dim or heads.size,
            window=window,
            is_chunked=config.layer_type(self.index) == "chunked_attention",
            has_gate=config.attn_output_gate,
            shares_keys=config.attention_k_eq_v and window is None,
            norms_across_heads=config.qk_norm_type == "per_layer",
            precision=inputs,
            output_precision=output,
            kv_dtype=self.kv_dtype,
        )

    @property
    def _names(self) -> _Names:
        return _names_of(self.config)

    def _precision(self, module: str) -> Precision:
        names, draft = self._names, self.index - self.config.num_hidden_layers
        is_apart = draft >= 0 and names.drafts
        layer = f"{names.drafts}.{draft}" if is_apart else f"{names.layers}.{self.index}"
        return self.quantization.precision_of(f"{layer}.{module}")

    def _dense(self, module: str) -> Precision:
        """No engine has a dense GEMM in mxfp4."""
        precision = self._precision(module)
        return BF16 if precision.weights == "mxfp4" else precision
