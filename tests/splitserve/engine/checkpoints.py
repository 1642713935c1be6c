"""Random-weight checkpoints as transformers writes them, and ways to drive a runner."""

import numpy as np

from splitserve.engine.runner import Chunk, Sampling

GREEDY = Sampling()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# No size is a multiple of a vector, and together they cover every layout of heads.
SHAPES = {
    "grouped-bf16": {"dtype": "bfloat16", "heads": 6, "kv_heads": 2, "head_dim": 18},
    "tied-fp16": {"dtype": "float16", "heads": 3, "kv_heads": 3, "head_dim": 80, "tied": True},
    "sharded-llama3-fp32": {
        "dtype": "float32",
        "heads": 7,
        "kv_heads": 1,
        "head_dim": 34,
        "rope": LLAMA3_ROPE,
        "shard": "100KB",
    },
}
_GROUPED = {"dtype": "bfloat16", "heads": 4, "kv_heads": 2}
FAMILIES = {
    # Only its last layer has a window.
    "qwen2": _GROUPED
    | {"family": "Qwen2", "head_dim": 14, "tied": True, "sliding_window": 9}
    | {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3": _GROUPED | {"family": "Qwen3", "head_dim": 22},
    "mistral": _GROUPED | {"family": "Mistral", "head_dim": 16, "sliding_window": 20},
}
VOCAB_SIZE = 211
BOS = 1


def write_checkpoint(
    folder, dtype, heads, kv_heads, head_dim, tied=False, rope=None, shard="1GB", **more
):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, more.pop("family", "Llama") + "Config")(
        vocab_size=VOCAB_SIZE,
        bos_token_id=BOS,
        hidden_size=heads * 13,
        intermediate_size=more.pop("intermediate_size", 150),
        num_hidden_layers=3,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        tie_word_embeddings=tied,
        initializer_range=0.15,
        rope_parameters=rope,
        **more,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def reference_logits(folder, token_ids):
    """[tokens, vocabulary], from transformers in fp32."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=count).tolist()


def logits_after(runner, token_ids, ends, blocks):
    """Compute a sequence in chunks that stop at `ends`, and return each chunk's last logits."""
    chunks = (
        Chunk(token_ids[start:end], start, blocks, GREEDY)
        for start, end in zip([0, *ends], ends, strict=False)
    )
    return np.array([runner.logits([chunk])[0].tolist() for chunk in chunks], np.float32)
