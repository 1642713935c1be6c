"""Attention's two products, read in place from the paged KV.

In a block, one head's keys are [head size, block size] and its values [block size, head size],
so both products are chains of the same kind as a matmul's. Where a size is not a multiple of
the lanes, a load runs past it: those lanes may hold anything, and their sums are never used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types

from splitserve.engine.cpu.kernels.emitter import (
    F32,
    I16,
    I32,
    I64,
    Emitter,
    Sums,
    Value,
    call_one_of,
)
from splitserve.engine.cpu.kernels.primitives import FLOATS, INTS, primitive
from splitserve.engine.cpu.target import ATTENTION_ROWS, ATTENTION_VECTORS, LANES

_INT = types.int64
_LINE_BYTES = 64
_USUAL_BLOCK_SIZE = 16  # the pieces of such a block share a cache line
_STORED = {4: F32, 2: I16}  # by the bytes of a value


def _load_kv(emit: Emitter, pointer: Value, item_bytes: int) -> Value:
    if item_bytes == 4:
        return emit.load(pointer)
    bits = emit.builder.zext(emit.load(pointer, I16), emit.constant(0, I32).type)
    return emit.builder.bitcast(emit.builder.shl(bits, emit.constant(16, I32)), emit.vector)


def _call_tile(emit: Emitter, name: str, body: Callable[..., None], *arguments: Value) -> None:
    item_bytes, num_rows, *rest = arguments
    bodies = {
        size * 100 + rows: partial(body, size, rows)
        for size in _STORED
        for rows in range(1, ATTENTION_ROWS + 1)
    }
    key = emit.builder.add(emit.builder.mul(item_bytes, I64(100)), num_rows)
    call_one_of(emit.builder, name, key, bodies, rest)


def _emit_scores(item_bytes: int, num_rows: int, builder: Any, *arguments: Value) -> None:
    queries, scores, stride, keys, head_size, block_size, offsets, positions = arguments
    emit = Emitter(builder, LANES)
    keys = builder.inttoptr(keys, _STORED[item_bytes].as_pointer())
    pieces = [
        emit.at(keys, builder.load(emit.at(offsets, i))) for i in range(2 * ATTENTION_VECTORS)
    ]
    sums = Sums(emit, num_rows, ATTENTION_VECTORS)
    with emit.loop(head_size) as index:
        lines = [emit.at(piece, index, block_size) for piece in pieces]
        for line in lines[ATTENTION_VECTORS :: _USUAL_BLOCK_SIZE // LANES]:
            emit.prefetch(line)
        vectors = [_load_kv(emit, line, item_bytes) for line in lines[:ATTENTION_VECTORS]]
        sums.add_products(emit.at(queries, index), stride, vectors)
    # In order of position, so that a piece overwrites the unused lanes of the one before.
    starts = [builder.load(emit.at(positions, i)) for i in range(ATTENTION_VECTORS)]
    for row, piece, value in sums:
        emit.store(emit.at(emit.at(scores, row, stride), starts[piece]), value)


@primitive(types.void, _INT, _INT, FLOATS, FLOATS, _INT, _INT, _INT, _INT, INTS, INTS)
def score_tile(emit: Emitter, *arguments: Value) -> None:
    """Queries times `ATTENTION_VECTORS` pieces of keys, prefetching as many more.

    Piece i is up to `LANES` tokens of one block: its keys are at `keys + offsets[i]`, and its
    scores go to `positions[i]`.
    """
    _call_tile(emit, "score_tile", _emit_scores, *arguments)


def _emit_mix(item_bytes: int, num_rows: int, builder: Any, *arguments: Value) -> None:
    weights, target, stride, values, head_size, block_size, offsets, length = arguments
    emit = Emitter(builder, LANES)
    sums = Sums(emit, num_rows, ATTENTION_VECTORS)
    values = builder.inttoptr(values, _STORED[item_bytes].as_pointer())
    num_blocks = builder.udiv(builder.add(length, builder.sub(block_size, I64(1))), block_size)
    with emit.loop(num_blocks) as block:
        here, ahead = (
            emit.at(values, builder.load(emit.at(emit.at(offsets, block), i))) for i in (0, 1)
        )
        start = builder.mul(block, block_size)
        left = builder.sub(length, start)
        count = builder.select(builder.icmp_signed("<", left, block_size), left, block_size)
        with emit.loop(count) as slot:
            for column in range(0, ATTENTION_VECTORS * LANES, _LINE_BYTES // item_bytes):
                emit.prefetch(emit.at(emit.at(ahead, slot, head_size), column))
            line = emit.at(here, slot, head_size)
            vectors = [
                _load_kv(emit, emit.at(line, i * LANES), item_bytes)
                for i in range(ATTENTION_VECTORS)
            ]
            sums.add_products(emit.at(emit.at(weights, start), slot), stride, vectors)
    for row, vector, value in sums:
        emit.store(emit.at(emit.at(target, row, stride), vector * LANES), value)


@primitive(types.void, _INT, _INT, FLOATS, FLOATS, _INT, _INT, _INT, _INT, INTS, _INT)
def mix_tile(emit: Emitter, *arguments: Value) -> None:
    """Weights times `ATTENTION_VECTORS` vectors of each of the first `length` tokens' values.

    Block i's values are at `values + offsets[i]`. One more offset follows, to be prefetched.
    """
    _call_tile(emit, "mix_tile", _emit_mix, *arguments)
