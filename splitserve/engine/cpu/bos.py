"""The keys and values of the token that begins a prompt, computed without rounding the weights.

Later tokens give that one much of their attention, and a few of its activations are huge, so it
would cause a third of the fast mode's error. Its KV depends on no other token.
"""

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.architecture import EMBEDDING, GATE_UP, QK_NORMS, QKV, architecture_of
from splitserve.engine.checkpoint import Checkpoint
from splitserve.engine.tensor_files import StoredTensor

Vector = NDArray[np.float32]


def bos_token(checkpoint: Checkpoint) -> int | None:
    token = checkpoint.config.bos_token_id
    return token if isinstance(token, int) and 0 <= token < checkpoint.config.vocab_size else None


def first_kv(checkpoint: Checkpoint, token: int) -> list[tuple[Vector, Vector]]:
    """For each layer. At position 0 RoPE changes nothing, and attention returns the values."""
    config, architecture = checkpoint.config, architecture_of(checkpoint.config)
    group_size = config.num_attention_heads // config.num_kv_heads

    def normed(rows: Vector, weights: StoredTensor) -> Vector:
        mean_square = np.square(rows).mean(axis=-1, keepdims=True)
        scale = weights.read().astype(np.float32) / np.sqrt(mean_square + config.rms_norm_eps)
        return np.ravel(rows * scale)

    def product(layer: int, part: str, inputs: Vector) -> Vector:
        # Unlike BLAS, einsum adds in one order whatever the number of threads.
        matrix = checkpoint.layer(layer, part).read().astype(np.float32)
        outputs: Vector = np.einsum("oi,i", matrix, inputs)
        if architecture.has_qkv_bias and part in QKV:
            outputs += checkpoint.layer(layer, part, "bias").read().astype(np.float32)
        return outputs

    residual, layers = checkpoint.tensors[EMBEDDING].read()[token].astype(np.float32), []
    for layer in range(config.num_hidden_layers):
        inputs = normed(residual, checkpoint.layer(layer, "input_layernorm"))
        keys, values = (product(layer, part, inputs) for part in QKV[1:])
        if architecture.has_qk_norm:
            keys = normed(keys.reshape(-1, config.head_size), checkpoint.layer(layer, QK_NORMS[1]))
        layers.append((keys, values))
        attended = values.reshape(-1, config.head_size).repeat(group_size, axis=0).ravel()
        residual += product(layer, "self_attn.o_proj", attended)
        inputs = normed(residual, checkpoint.layer(layer, "post_attention_layernorm"))
        gate, up = (product(layer, part, inputs) for part in GATE_UP)
        residual += product(layer, "mlp.down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * up)
    return layers
