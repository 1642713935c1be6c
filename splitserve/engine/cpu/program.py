"""The model, written as a list of ops over fixed buffers."""

from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.architecture import (
    FINAL_NORM,
    GATE_UP,
    QK_NORMS,
    QKV,
    architecture_of,
    windows,
)
from splitserve.engine.checkpoint import Checkpoint
from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.records import WHOLE_SHARE, Kind, Op
from splitserve.engine.cpu.target import padded
from splitserve.engine.cpu.weights import pack, packed_bytes
from splitserve.engine.tensor_files import StoredTensor

# Longer steps run as several passes, which keeps the buffers small and in cache.
MAX_ROWS = 240
_MATRICES = (QKV, ("self_attn.o_proj",), GATE_UP, ("mlp.down_proj",))

Buffer = NDArray[np.float32]


def weight_bytes(checkpoint: Checkpoint, *, int8: bool) -> int:
    layers = range(checkpoint.config.num_hidden_layers)
    matrices = [[checkpoint.head], *(m for layer in layers for m in _matrices(checkpoint, layer))]
    return sum(packed_bytes(parts, int8=int8) for parts in matrices)


class Program:
    """Owns all that its ops point to. Input: embeddings in `update`, zeros in `residual`."""

    def __init__(self, checkpoint: Checkpoint, pool: Buffer, *, int8: bool) -> None:
        config = checkpoint.config
        self._int8 = int8
        self._arena = Arena(weight_bytes(checkpoint, int8=int8))
        self._ops: list[Op] = []
        self._owned: list[object] = [pool]
        self._quantized = cache(_buffer)  # one for each width
        self._sampled_only = False

        q_width = padded(config.num_attention_heads * config.head_size)
        kv_width = padded(config.num_kv_heads * config.head_size)
        self.key_column, self.value_column = q_width, q_width + kv_width
        self.residual, self.update, normed = (_buffer(config.hidden_size) for _ in range(3))
        qkv, attended = _buffer(q_width + 2 * kv_width), _buffer(q_width)
        mlp_width = padded(config.intermediate_size)
        gate_up, gated = _buffer(2 * mlp_width), _buffer(mlp_width)
        self.logits = _buffer(config.vocab_size)

        architecture = architecture_of(config)
        for layer, window in enumerate(windows(config)):
            to_qkv, to_output, to_gate_up, to_down = _matrices(checkpoint, layer)
            kv = address_of(pool[0, layer])
            self._add_and_norm(checkpoint.layer(layer, "input_layernorm"), normed)
            self._multiply(normed, to_qkv, qkv)
            if architecture.has_qkv_bias:
                biases = [_padded_vector(checkpoint.layer(layer, part, "bias")) for part in QKV]
                self._with_vectors(Kind.ADD_BIAS, qkv, qkv, biases)
            if architecture.has_qk_norm:
                norms = [checkpoint.layer(layer, part).read() for part in QK_NORMS]
                self._with_vectors(Kind.NORM_HEADS, qkv, qkv, norms)
            self._append(Kind.ROTATE_AND_STORE, qkv, qkv, kv=kv)
            self._sampled_only = layer == config.num_hidden_layers - 1
            self._append(Kind.ATTEND, qkv, attended, kv=kv, window=window or 0)
            self._multiply(attended, to_output, self.update)
            self._add_and_norm(checkpoint.layer(layer, "post_attention_layernorm"), normed)
            self._multiply(normed, to_gate_up, gate_up)
            self._append(Kind.SWIGLU, gate_up, gated)
            self._multiply(gated, to_down, self.update)
        self._add_and_norm(checkpoint.tensors[FINAL_NORM], normed)
        self._multiply(normed, [checkpoint.head], self.logits)
        self.ops = np.array(_with_fetches(self._ops), np.int64)

    def _add_and_norm(self, tensor: StoredTensor, target: Buffer) -> None:
        self._with_vectors(Kind.ADD_AND_NORM, self.update, target, [_padded_vector(tensor)])

    def _with_vectors(
        self, kind: Kind, source: Buffer, target: Buffer, parts: list[Buffer]
    ) -> None:
        weights = np.concatenate([part.astype(np.float32) for part in parts])
        self._owned.append(weights)
        self._append(kind, source, target, weights=address_of(weights))

    def _multiply(self, source: Buffer, parts: list[StoredTensor], target: Buffer) -> None:
        stored, panels = pack(parts, self._arena, int8=self._int8)
        if self._int8:
            quantized = self._quantized(source.shape[1])
            self._append(Kind.QUANTIZE, source, quantized)
            source = quantized
        self._append(Kind.MULTIPLY, source, target, weights=address_of(panels), format=stored)

    def _append(self, kind: Kind, source: Buffer, target: Buffer, **fields: int) -> None:
        self._owned += [source, target]
        self._ops.append(
            Op(
                kind,
                self._sampled_only,
                source=address_of(source),
                source_stride=source.strides[0] // source.itemsize,
                target=address_of(target),
                target_stride=target.strides[0] // target.itemsize,
                width=target.shape[1],
                depth=source.shape[1],
                **fields,
            )
        )


def _with_fetches(ops: list[Op]) -> list[Op]:
    """Share the prefetching of each layer's KV among the products that come before it.

    In a batch, products wait for arithmetic and attention waits for memory. This overlaps them.
    """
    ops = list(ops)
    products: dict[int, int] = {}  # the work of each since the last attention, by index
    for index, op in enumerate(ops):
        if op.kind is Kind.MULTIPLY:
            products[index] = op.width * op.depth
        elif op.kind is Kind.ATTEND:
            total = sum(products.values())
            shares = [WHOLE_SHARE * work // total for work in accumulate(products.values())]
            for product, (start, end) in zip(products, pairwise([0, *shares]), strict=True):
                ops[product] = ops[product]._replace(kv=op.kv, fetch_from=start, fetch_to=end)
            products = {}
    return ops


def _matrices(checkpoint: Checkpoint, layer: int) -> list[list[StoredTensor]]:
    return [[checkpoint.layer(layer, name) for name in names] for names in _MATRICES]


def _padded_vector(tensor: StoredTensor) -> Buffer:
    (size,) = tensor.shape
    return np.pad(tensor.read().astype(np.float32), (0, padded(size) - size))


def _buffer(columns: int) -> Buffer:
    """Rows are an odd number of cache lines apart, so that a tile's rows share no cache set."""
    stride = padded(columns) + 16
    return Arena(4 * MAX_ROWS * stride).take((MAX_ROWS, stride))[:, : padded(columns)]
