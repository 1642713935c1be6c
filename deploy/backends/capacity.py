"""The engine keys that decide a worker's capacity, each with what to do instead.

They are refused for a planned model. One that has no plan may be spread, and its KV stored, as the
user's keys say.
"""

from deploy.backends.engine_keys import BY_LAYOUT, NO_OTHER_PARALLELISM, set_with

_NOT_PRICED = "it changes a worker's capacity, and the plan cannot price it"

TRTLLM = {
    "moe_expert_parallel_size": BY_LAYOUT,
    "moe_tensor_parallel_size": BY_LAYOUT,
    "enable_attention_dp": BY_LAYOUT,
    "kv_cache_config.dtype": set_with("--kv-dtype"),
    **dict.fromkeys(
        ("kv_cache_config.max_tokens", "kv_cache_config.max_gpu_total_bytes"),
        set_with("--kv-fraction"),
    ),
    "kv_cache_config.host_cache_size": set_with("--host-cache-gb"),
    "speculative_config.decoding_type": set_with("--speculation"),
    **dict.fromkeys(
        (
            "kv_cache_config.mamba_state_config",
            "kv_cache_config.max_attention_window",
            "kv_connector_config",
        ),
        _NOT_PRICED,
    ),
}

VLLM = {
    "enable_expert_parallel": BY_LAYOUT,
    "decode_context_parallel_size": NO_OTHER_PARALLELISM,
    **dict.fromkeys(("kv_cache_dtype", "kv_cache_dtype_skip_layers"), set_with("--kv-dtype")),
    "quantization": set_with("--weights, and a --checkpoint that holds them"),
    "gpu_memory_utilization": set_with("--kv-fraction"),
    "kv_cache_memory_bytes": set_with("--kv-fraction, or on a CPU --kv-blocks"),
    **dict.fromkeys(
        (
            "kv_offloading_size",  # which would also take the place of NIXL
            "kv_offloading_backend",
            "kv_transfer_config.kv_connector",
            "kv_transfer_config.kv_connector_extra_config.connectors",
            "kv_transfer_config.kv_connector_extra_config.cpu_bytes_to_use",
        ),
        set_with("--host-cache-gb"),
    ),
    **dict.fromkeys(
        ("speculative_config.method", "speculative_config.num_speculative_tokens"),
        set_with("--speculation"),
    ),
    **dict.fromkeys(
        (
            "cpu_offload_gb",
            "offload_group_size",
            "disable_hybrid_kv_cache_manager",
            "mamba_block_size",
            "mamba_cache_dtype",
            "mamba_cache_mode",
        ),
        _NOT_PRICED,
    ),
}

SGLANG = {
    **dict.fromkeys(("dp_size", "data_parallel_size", "enable_dp_attention"), BY_LAYOUT),
    **dict.fromkeys(("ep_size", "expert_parallel_size"), BY_LAYOUT),
    "kv_cache_dtype": set_with("--kv-dtype"),
    **dict.fromkeys(("mem_fraction_static", "max_total_tokens"), set_with("--kv-fraction")),
    **dict.fromkeys(("attn_cp_size", "dcp_size"), NO_OTHER_PARALLELISM),
    "speculative_algorithm": set_with("--speculation"),
    **dict.fromkeys(
        ("enable_hierarchical_cache", "hicache_size", "hicache_ratio"), set_with("--host-cache-gb")
    ),
    **dict.fromkeys(
        (
            "cpu_offload_gb",
            "disable_hybrid_swa_memory",
            "disaggregation_decode_enable_offload_kvcache",
            "enable_hisparse",
            "enable_lmcache",
            "hicache_storage_backend",
            "hicache_write_policy",
            "mamba_full_memory_ratio",
            "mamba_radix_cache_strategy",
            "mamba_track_interval",
            "max_mamba_cache_size",
            "swa_full_tokens_ratio",
        ),
        _NOT_PRICED,
    ),
}
