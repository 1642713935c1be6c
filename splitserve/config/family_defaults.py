"""What a config leaves unsaid: its family's defaults, and a context that RoPE scaling stretches."""

from typing import Any

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 4}
_QWEN = {"num_key_value_heads": 32}
_LLAMA4 = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 8192,
}
_GEMMA4 = {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256}
# From the config classes of transformers 5.17, which saves a nested config without these.
_DEFAULTS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "gemma": ((256000, 3072, 24576, 28, 16, 8192), _GEMMA | {"num_key_value_heads": 16}),
    "gemma2": ((256000, 2304, 9216, 26, 8, 8192), _GEMMA | {"sliding_window": 4096}),
    "gemma3_text": ((262208, 2304, 9216, 26, 8, 131072), _GEMMA | {"sliding_window": 4096}),
    "gemma4_text": ((262144, 2304, 9216, 30, 8, 131072), _GEMMA | _GEMMA4),
    "llama": ((32000, 4096, 11008, 32, 32, 2048), {}),
    "llama4_text": ((202048, 5120, 8192, 48, 40, 131072), _LLAMA4),
    "mistral": (
        (32000, 4096, 14336, 32, 32, 131072),
        {"num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ((151936, 4096, 22016, 32, 32, 32768), _QWEN),
    "qwen3": ((151936, 4096, 22016, 32, 32, 32768), _QWEN | {"head_dim": 128}),
}
_MOST_CONTEXT = 2**24


def family_defaults(family: object) -> dict[str, Any]:
    """For the keys that are absent. One that is null stays so."""
    sizes, others = _DEFAULTS.get(str(family), ((), {}))
    return dict(zip(_SIZES, sizes, strict=False)) | others


def stretched(context: int, keys: dict[str, Any]) -> int:
    """The context that the config's RoPE scaling reaches, given the one that it states.

    Gemma 3 states the stretched one. So do most configs with YaRN, but not those whose users added
    it, as Qwen's model cards tell them to.
    """
    rope = keys.get("rope_scaling") or keys.get("rope_parameters")
    if not isinstance(rope, dict) or "gemma3" in str(keys.get("model_type")):
        return context
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    base = rope.get("original_max_position_embeddings") or context
    if kind not in ("linear", "dynamic", "yarn"):
        return context
    if not isinstance(factor, int | float) or not isinstance(base, int):
        return context
    is_sound = 0 < factor <= _MOST_CONTEXT and 0 < base <= _MOST_CONTEXT / factor
    return max(context, int(base * factor)) if is_sound else context
