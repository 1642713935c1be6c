"""Attention's two products, read in place from the paged KV.

In a block, one head's keys are [head size, block size] and its values [block size, head size],
so both products are chains of the same kind as a matmul's. Keys that are multiplied in pairs are
[head size / 2, block size, 2]. Where a size is not a multiple of the lanes, a load runs past it:
those lanes may hold anything, and their sums are never used.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from splitserve.engine.cpu.kernels.emitter import (
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Sums,
    Value,
    call_one_of,
)
from splitserve.engine.cpu.kernels.primitives import FLOATS, INTS, primitive
from splitserve.engine.cpu.records import CHUNK_STRIDE, KvForm
from splitserve.engine.cpu.target import ATTENTION_ROWS, ATTENTION_VECTORS, HAS_BF16_DOT, LANES

_INT = types.int64
_LINE_BYTES = 64
_USUAL_BLOCK_SIZE = 16  # the pieces of such a block share a cache line
_ITEM_BYTES = {KvForm.FP32: 4, KvForm.BF16: 2} | ({KvForm.BF16_PAIRS: 2} if HAS_BF16_DOT else {})


def _load_kv(emit: Emitter, form: KvForm, pointer: Value) -> Value:
    if form is not KvForm.BF16:
        return emit.load(pointer)
    builder, sixteen = emit.builder, emit.constant(16, I32)
    bits = builder.zext(emit.load(pointer, I16), sixteen.type)
    return builder.bitcast(builder.shl(bits, sixteen), emit.vector)


def _paired(emit: Emitter, even: Value, odd: Value) -> list[Value]:
    """Two vectors, in whose lanes a cache line of each token's values is interleaved."""
    builder, words = emit.builder, Emitter(emit.builder, 2 * LANES)
    lines, kind = (words.load(even, I16), words.load(odd, I16)), words.constant(0, I32).type
    orders = (
        [I32(first + i // 2 + i % 2 * 2 * LANES) for i in range(2 * LANES)] for first in (0, LANES)
    )
    vectors = (builder.shuffle_vector(*lines, ir.Constant(kind, order)) for order in orders)
    return [builder.bitcast(vector, emit.vector) for vector in vectors]


def _address(emit: Emitter, table: Value, index: Value | int) -> Value:
    return emit.builder.inttoptr(emit.builder.load(emit.at(table, index)), I8.as_pointer())


def _call_tile(emit: Emitter, name: str, body: Callable[..., None], *arguments: Value) -> None:
    form, num_rows, *rest = arguments
    bodies = {
        each * 100 + rows: partial(body, each, rows)
        for each, rows in product(_ITEM_BYTES, range(1, ATTENTION_ROWS + 1))
    }
    key = emit.builder.add(emit.builder.mul(form, I64(100)), num_rows)
    call_one_of(emit.builder, name, key, bodies, rest)


def _emit_scores(form: KvForm, num_rows: int, builder: Any, *arguments: Value) -> None:
    queries, stride, scores, depth, row_bytes, addresses, positions, fetched = arguments
    emit = Emitter(builder, LANES)
    pieces = [_address(emit, addresses, i) for i in range(ATTENTION_VECTORS)]
    ahead = [_address(emit, fetched, i) for i in range(ATTENTION_VECTORS)]
    sums = Sums(emit, num_rows, ATTENTION_VECTORS)
    with emit.loop(depth) as index:
        for piece in ahead[:: _USUAL_BLOCK_SIZE // LANES]:
            emit.prefetch(emit.at(piece, index, row_bytes))
        vectors = [_load_kv(emit, form, emit.at(piece, index, row_bytes)) for piece in pieces]
        sums.add_products(
            emit.at(queries, index), stride, vectors, is_paired=form is KvForm.BF16_PAIRS
        )
    # In order of position, so that a piece overwrites the unused lanes of the one before.
    starts = [builder.load(emit.at(positions, i)) for i in range(ATTENTION_VECTORS)]
    for row, piece, value in sums:
        emit.store(emit.at(emit.at(scores, row, CHUNK_STRIDE), starts[piece]), value)


@primitive(types.void, _INT, _INT, FLOATS, _INT, FLOATS, _INT, _INT, INTS, INTS, INTS)
def score_tile(emit: Emitter, *arguments: Value) -> None:
    """Queries times `ATTENTION_VECTORS` pieces of keys, prefetching as many at `fetched`.

    Piece i is up to `LANES` tokens of one block: its keys are at `addresses[i]`, and its scores go
    to `positions[i]`.
    """
    _call_tile(emit, "score_tile", _emit_scores, *arguments)


def _emit_mix(form: KvForm, num_rows: int, builder: Any, *arguments: Value) -> None:
    weights, target, stride, factors, length, addresses, fetched, offset = arguments
    emit, inputs = Emitter(builder, LANES), 1 + (form is KvForm.BF16_PAIRS)
    vector_bytes = LANES * _ITEM_BYTES[form]

    def place(row: int, vector: int) -> Value:
        return emit.at(emit.at(target, row, stride), vector * LANES)

    def earlier(row: int, vector: int) -> Value:
        factor = emit.splat(builder.load(emit.at(factors, row)))
        return builder.fmul(emit.load(place(row, vector)), factor)

    def lines(table: Value, index: Value) -> list[Value]:
        first = emit.at(table, index, inputs)
        return [emit.at(_address(emit, first, i), offset) for i in range(inputs)]

    sums = Sums(emit, num_rows, ATTENTION_VECTORS, earlier)
    with emit.loop(builder.udiv(builder.add(length, I64(inputs - 1)), I64(inputs))) as index:
        for line in lines(fetched, index):
            for byte in range(0, ATTENTION_VECTORS * vector_bytes, _LINE_BYTES):
                emit.prefetch(emit.at(line, byte))
        here = lines(addresses, index)
        if form is KvForm.BF16_PAIRS:
            offsets = range(0, ATTENTION_VECTORS * vector_bytes, _LINE_BYTES)
            vectors = [v for i in offsets for v in _paired(emit, *(emit.at(p, i) for p in here))]
        else:
            offsets = range(0, ATTENTION_VECTORS * vector_bytes, vector_bytes)
            vectors = [_load_kv(emit, form, emit.at(here[0], i)) for i in offsets]
        sums.add_products(
            emit.at(weights, index), I64(CHUNK_STRIDE), vectors, is_paired=inputs == 2
        )
    for row, vector, value in sums:
        emit.store(place(row, vector), value)


@primitive(types.void, _INT, _INT, FLOATS, FLOATS, _INT, FLOATS, _INT, INTS, INTS, _INT)
def mix_tile(emit: Emitter, *arguments: Value) -> None:
    """`target = factors * target + weights @ values`, for `ATTENTION_VECTORS` vectors of a head.

    Token i's values are at `addresses[i] + offset`. As many bytes are prefetched from `fetched[i]`.
    """
    _call_tile(emit, "mix_tile", _emit_mix, *arguments)
