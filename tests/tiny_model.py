"""A random-weight Llama checkpoint, small enough to start in a moment."""

import json

import numpy as np
from safetensors.numpy import save_file

from splitserve.byte_tokenizer import EOS_TOKEN_ID, write_byte_tokenizer

VOCAB_SIZE = 320


def write_tiny_model(folder, seed=0):
    width, mlp, layers, heads, kv_heads = 64, 128, 2, 4, 2
    kv_width = width // heads * kv_heads
    rng = np.random.default_rng(seed)

    def matrix(rows, columns):
        return (rng.standard_normal((rows, columns)) * 1.5 / columns**0.5).astype(np.float32)

    tensors = {
        "model.embed_tokens.weight": matrix(VOCAB_SIZE, width),
        "model.norm.weight": np.ones(width, np.float32),
        "lm_head.weight": matrix(VOCAB_SIZE, width),
    }
    for layer in range(layers):
        named = {
            "input_layernorm": np.ones(width, np.float32),
            "post_attention_layernorm": np.ones(width, np.float32),
            "self_attn.q_proj": matrix(width, width),
            "self_attn.k_proj": matrix(kv_width, width),
            "self_attn.v_proj": matrix(kv_width, width),
            "self_attn.o_proj": matrix(width, width),
            "mlp.gate_proj": matrix(mlp, width),
            "mlp.up_proj": matrix(mlp, width),
            "mlp.down_proj": matrix(width, mlp),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": value for name, value in named.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_TOKEN_ID,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_byte_tokenizer(folder, VOCAB_SIZE)
    return folder
