"""A small config of each newer family, in its publisher's form, and what transformers counts."""

from typing import NamedTuple

BASE = {
    "num_hidden_layers": 4,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 500,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}
ROUTED = BASE | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
LATENT = ROUTED | {
    "num_key_value_heads": 8,
    "head_dim": 16,
    "first_k_dense_replace": 1,
    "q_lora_rank": 40,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
}
INDEX = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 64}
MIXED = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]

CONFIGS = {
    "qwen3_5_moe_text": BASE
    | {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 16,
        "linear_num_value_heads": 6,
        "linear_value_head_dim": 24,
        "linear_conv_kernel_dim": 4,
        "num_experts": 8,
        "shared_expert_intermediate_size": 56,
    },
    "kimi_linear": LATENT
    | {
        "num_experts": 8,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": 6,
            "head_dim": 16,
            "short_conv_kernel_size": 4,
        },
    },
    "nemotron_h": ROUTED
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "mamba_num_heads": 12,
        "mamba_head_dim": 16,
        "ssm_state_size": 24,
        "n_groups": 2,
        "conv_kernel": 4,
        "moe_latent_size": 64,
        "moe_shared_expert_intermediate_size": 56,
    },
    "deepseek_v32": LATENT | INDEX,
    "glm_moe_dsa": LATENT | INDEX | {"indexer_types": ["full", "shared", "full", "shared"]},
    "deepseek_v4": ROUTED
    | INDEX
    | {
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 40,
        "intermediate_size": 48,
        "o_groups": 2,
        "o_lora_rank": 24,
        "compress_ratios": [0, 4, 128, 4],
        "sliding_window": 128,
        "hc_mult": 4,
        "num_hash_layers": 0,
    },
    "minimax_m2": BASE | {"num_local_experts": 8, "intermediate_size": 48},
    "minimax_m3_vl_text": BASE
    | {
        "num_local_experts": 8,
        "intermediate_size": 48,
        "dense_intermediate_size": 160,
        "shared_intermediate_size": 56,
        "moe_layer_freq": [0, 1, 1, 1],
        "rotary_dim": 16,
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1, 1, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 48,
            "sparse_block_size": 16,
            "sparse_topk_blocks": 4,
        },
    },
    "llama4_text": BASE
    | {
        "num_local_experts": 8,
        "intermediate_size": 48,
        "intermediate_size_mlp": 160,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 64,
    },
    "gemma4_text": BASE
    | {
        "layer_types": MIXED,
        "sliding_window": 64,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
    },
    "mimo_v2_flash": ROUTED
    | {
        "n_shared_experts": None,
        "hybrid_layer_pattern": [0, 1, 1, 0],
        "layer_types": MIXED,
        "moe_layer_freq": [0, 1, 1, 1],
        "sliding_window": 64,
        "head_dim": 48,
        "v_head_dim": 16,
        "swa_num_key_value_heads": 4,
    },
}
CONFIGS = {family: keys | {"model_type": family} for family, keys in CONFIGS.items()}


class Counts(NamedTuple):
    """In values. `tests/vllm/test_model_sizes.py` has transformers count them again."""

    matrices: int
    cached_each_token: float
    recurrent_state: int = 0
    conv_state: int = 0  # of four tokens, where an engine keeps only the last three


COUNTS = {
    "qwen3_5_moe_text": Counts(838272, 128, 6912, 2496),
    "kimi_linear": Counts(739264, 144, 4608, 3456),
    "nemotron_h": Counts(392448, 128, 9216, 2304),
    "deepseek_v32": Counts(915456, 2048),
    "glm_moe_dsa": Counts(898304, 1984),
    "deepseek_v4": Counts(956928, 48.5),
    "minimax_m2": Counts(787200, 512),
    "minimax_m3_vl_text": Counts(811776, 656),
    "llama4_text": Counts(684288, 128),
    "gemma4_text": Counts(1057536, 256),
    "mimo_v2_flash": Counts(746496, 256),
}
