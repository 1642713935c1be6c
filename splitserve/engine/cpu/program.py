"""The model, written as a list of ops over fixed buffers."""

from functools import cache, cached_property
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
from splitserve.engine.cpu.bos import bos_token, first_kv
from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.records import (
    CHUNK_FLOATS,
    WHOLE_SHARE,
    Format,
    Kind,
    KvForm,
    Op,
    query_floats,
)
from splitserve.engine.cpu.target import HAS_BF16_DOT, PANEL_COLUMNS, padded
from splitserve.engine.cpu.weights import exact_format, pack, packed_bytes
from splitserve.engine.tensor_files import StoredTensor

_BUFFER_ROWS = 240
_MATRICES = (QKV, ("self_attn.o_proj",), GATE_UP, ("mlp.down_proj",))

Buffer = NDArray[np.float32]
Matrix = list[StoredTensor]  # joined along their outputs


class Program:
    """Owns all that its ops point to. Input: embeddings in `residual`, zeros in `update`.

    Its products are in vector registers. `TileProgram` replaces the three steps that have them.
    """

    # Longer steps run as several passes, which keeps the buffers small and in cache.
    pass_rows = _BUFFER_ROWS
    span_rows = 0  # tokens in one item of attention
    row_scales = 0
    _attention = Kind.ATTEND

    def __init__(
        self, checkpoint: Checkpoint, pool: Buffer, *, int8: bool, vnni: bool = False
    ) -> None:
        config = checkpoint.config
        self._int8, self._vnni = int8, vnni
        self._checkpoint = checkpoint
        self._ops: list[Op] = []
        self._owned: list[object] = [pool]
        self._buffer = cache(lambda purpose, columns: new_buffer(columns))
        self._sampled_only = False

        group_size = config.num_attention_heads // config.num_kv_heads
        # Enough queries to pay for reading the keys, and few enough to stay in L2.
        self.span_rows = self.span_rows or -(-_BUFFER_ROWS // group_size)
        self._scratch_size = CHUNK_FLOATS + self.span_rows * group_size * query_floats(
            padded(config.head_size)
        )
        halved = KvForm.BF16_PAIRS if int8 and vnni and HAS_BF16_DOT else KvForm.BF16
        self.kv_form = halved if pool.itemsize == 2 else KvForm.FP32

        q_width = padded(config.num_attention_heads * config.head_size)
        kv_width = padded(config.num_kv_heads * config.head_size)
        self.key_column, self.value_column = q_width, q_width + kv_width
        self.residual, self.update = (new_buffer(config.hidden_size) for _ in range(2))
        qkv, gated = _overlaid_buffers(q_width + 2 * kv_width, config.intermediate_size)
        attended = new_buffer(q_width)
        self.logits = new_buffer(config.vocab_size)

        self.bos = bos_token(checkpoint) if int8 else None
        bos_kv = None if self.bos is None else first_kv(checkpoint, self.bos)
        architecture = architecture_of(config)
        for layer, window in enumerate(windows(config)):
            to_qkv, to_output, to_gate_up, to_down = _matrices(checkpoint, layer)
            kv = address_of(pool[0, layer])
            self._project(checkpoint.layer(layer, "input_layernorm"), to_qkv, qkv)
            if architecture.has_qkv_bias:
                biases = [padded_vector(checkpoint.layer(layer, part, "bias")) for part in QKV]
                self._with_vectors(Kind.ADD_BIAS, qkv, qkv, biases)
            if architecture.has_qk_norm:
                norms = [checkpoint.layer(layer, part).read() for part in QK_NORMS]
                self._with_vectors(Kind.NORM_HEADS, qkv, qkv, norms)
            if bos_kv:
                parts = [np.pad(part, (0, kv_width - len(part))) for part in bos_kv[layer]]
                self._with_vectors(Kind.ROTATE_AND_STORE, qkv, qkv, parts, kv=kv)
            else:
                self._append(Kind.ROTATE_AND_STORE, qkv, qkv, kv=kv)
            self._sampled_only = layer == config.num_hidden_layers - 1
            self._append(self._attention, qkv, attended, kv=kv, window=window or 0)
            self._add_product(attended, to_output)
            self._gate(checkpoint.layer(layer, "post_attention_layernorm"), to_gate_up, gated)
            self._add_product(gated, to_down)
        self._project(checkpoint.tensors[FINAL_NORM], [checkpoint.head], self.logits)
        self.ops = np.array(_with_fetches(self._ops), np.int64)

    @property
    def int8_name(self) -> str:
        name = "cpu rotated int8 layers" if self._vnni else "cpu grouped int8"
        return f"{name}, bf16 attention" if self.kv_form is KvForm.BF16_PAIRS else name

    def scratch_size(self, stride: int) -> int:
        """The floats that a thread needs, when a row as long as the context takes `stride`."""
        return self._scratch_size

    @cached_property
    def _arena(self) -> Arena:
        return Arena(weight_bytes(self._checkpoint, int8=self._int8, vnni=self._vnni))

    def _project(self, norm: StoredTensor, matrix: Matrix, target: Buffer) -> None:
        """`target = norm(residual) @ matrix`"""
        normed = self._buffer("normed", self.residual.shape[1])
        self._with_vectors(Kind.ADD_AND_NORM, self.update, normed, [padded_vector(norm)])
        self._multiply(normed, matrix, target)

    def _gate(self, norm: StoredTensor, matrix: Matrix, target: Buffer) -> None:
        """`target = swiglu(norm(residual) @ matrix)`"""
        gate_up = self._buffer("gate_up", 2 * target.shape[1])
        self._project(norm, matrix, gate_up)
        self._append(Kind.SWIGLU, gate_up, target)

    def _add_product(self, source: Buffer, matrix: Matrix) -> None:
        """`residual += source @ matrix`, which here the next norm completes."""
        self._multiply(source, matrix, self.update)

    def _with_vectors(
        self, kind: Kind, source: Buffer, target: Buffer, parts: list[Buffer], **fields: int
    ) -> None:
        weights = np.concatenate([part.astype(np.float32) for part in parts])
        self._owned.append(weights)
        self._append(kind, source, target, weights=address_of(weights), **fields)

    def _multiply(self, source: Buffer, parts: Matrix, target: Buffer) -> None:
        stored = _format_of(parts, self._int8, self._vnni, is_head=target is self.logits)
        panels, *pointed_to = pack(parts, stored, self._arena)
        self._owned += pointed_to
        if stored is Format.CODED_BF16:  # room for a decoded panel
            self._scratch_size = max(self._scratch_size, source.shape[1] * PANEL_COLUMNS)
        if self._int8:
            quantized = self._buffer("quantized", source.shape[1])
            self._append(Kind.QUANTIZE, source, quantized, format=stored)
            source = quantized
        self._append(Kind.MULTIPLY, source, target, weights=address_of(panels), format=stored)

    def _append(self, kind: Kind, source: Buffer, target: Buffer, **fields: int) -> None:
        self._owned += [source, target]
        op = Op(
            kind,
            self._sampled_only,
            source=address_of(source),
            source_stride=source.strides[0] // source.itemsize,
            target=address_of(target),
            target_stride=target.strides[0] // target.itemsize,
            width=target.shape[1],
            depth=source.shape[1],
        )
        self._ops.append(op._replace(**fields))


def _with_fetches(ops: list[Op]) -> list[Op]:
    """Share the prefetching of each layer's KV among the products that come before it.

    In a batch, products wait for arithmetic and attention waits for memory. This overlaps them.
    """
    ops = list(ops)
    products: dict[int, int] = {}  # the work of each since the last attention, by index
    for index, op in enumerate(ops):
        if op.kind is Kind.MULTIPLY:
            products[index] = op.width * op.depth
        elif op.kind is Kind.ATTEND and products:
            total = sum(products.values())
            shares = [WHOLE_SHARE * work // total for work in accumulate(products.values())]
            for product, (start, end) in zip(products, pairwise([0, *shares]), strict=True):
                ops[product] = ops[product]._replace(kv=op.kv, fetch_from=start, fetch_to=end)
            products = {}
    return ops


def _format_of(matrix: Matrix, int8: bool, vnni: bool, *, is_head: bool) -> Format:
    """The logits have few rows, and their error is the answer's, so their rounding is finer."""
    if not int8:
        return exact_format(matrix)
    return Format.ROTATED_INT8 if vnni and not is_head else Format.INT8


def weight_bytes(checkpoint: Checkpoint, *, int8: bool, vnni: bool = False) -> int:
    return sum(
        packed_bytes(matrix, _format_of(matrix, int8, vnni, is_head=index == 0))
        for index, matrix in enumerate(all_matrices(checkpoint))
    )


def all_matrices(checkpoint: Checkpoint) -> list[Matrix]:
    """The head first."""
    layers = range(checkpoint.config.num_hidden_layers)
    return [[checkpoint.head], *(m for layer in layers for m in _matrices(checkpoint, layer))]


def _matrices(checkpoint: Checkpoint, layer: int) -> list[Matrix]:
    return [[checkpoint.layer(layer, name) for name in names] for names in _MATRICES]


def padded_vector(tensor: StoredTensor) -> Buffer:
    (size,) = tensor.shape
    return np.pad(tensor.read().astype(np.float32), (0, padded(size) - size))


def new_buffer(columns: int) -> Buffer:
    return _overlaid_buffers(columns)[0]


def _overlaid_buffers(*widths: int) -> list[Buffer]:
    """Buffers that are never in use together share their memory, and so their place in cache.

    Rows are an odd number of cache lines apart, so that a tile's rows share no cache set.
    """
    stride = padded(max(widths)) + 16
    rows = Arena(4 * _BUFFER_ROWS * stride).take((_BUFFER_ROWS, stride))
    return [rows[:, : padded(width)] for width in widths]
