"""Activations times packed weights.

A matrix is stored as panels of `PANEL_COLUMNS` output columns, each panel running along the
input, so a tile reads it as one stream. Weights stay in their stored type until they are in a
register.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from splitserve.engine.cpu.kernels.emitter import (
    F32,
    I8,
    I32,
    I64,
    Emitter,
    Sums,
    Value,
    call_one_of,
)
from splitserve.engine.cpu.kernels.primitives import FLOATS, floats, kernel, primitive
from splitserve.engine.cpu.records import WEIGHT_BYTES, Format
from splitserve.engine.cpu.target import (
    LANES,
    MATMUL_ROWS,
    PADDED_COLUMNS,
    PANEL_COLUMNS,
    WIDENS_FP16,
)

_UNROLL = 4
_LINE_BYTES = 64
import os

_PREFETCH_BYTES = int(os.environ.get("T_PF", 2048))
_ROW_BLOCK_FLOATS = int(
    os.environ.get("T_RB", 96 * 1024)
)  # activations that stay in L2 while the weights pass


def _strip_columns(num_rows: int) -> int:
    """One or two rows take several panels at once, for enough sums to hide their latency."""
    return PADDED_COLUMNS if num_rows <= 2 else PANEL_COLUMNS


strip_columns = kernel(_strip_columns)


def _widen(emit: Emitter, stored: Format, line: Value) -> list[Value]:
    """One input's weights in a panel, as two vectors."""
    builder = emit.builder
    if stored is Format.BF16:
        pairs = emit.load(line, I32)
        low = builder.shl(pairs, emit.constant(16, I32))
        high = builder.and_(pairs, emit.constant(-(1 << 16), I32))
        return [builder.bitcast(half, emit.vector) for half in (low, high)]
    halves = (line, emit.at(line, LANES * WEIGHT_BYTES[stored]))
    if stored is Format.FP16:
        return [builder.fpext(emit.load(half, ir.HalfType()), emit.vector) for half in halves]
    if stored is Format.INT8:
        return [builder.sitofp(emit.load(half, I8), emit.vector) for half in halves]
    return [emit.load(half, F32) for half in halves]


def _emit_tile(stored: Format, num_rows: int, builder: Any, *arguments: Value) -> None:
    source, source_stride, depth, weights, scales, target, target_stride = arguments
    emit = Emitter(builder, LANES)
    line_bytes = PANEL_COLUMNS * WEIGHT_BYTES[stored]
    num_panels = _strip_columns(num_rows) // PANEL_COLUMNS
    first = builder.inttoptr(weights, I8.as_pointer())
    panels = [emit.at(first, depth, panel * line_bytes) for panel in range(num_panels)]
    panel_bytes = builder.mul(depth, I64(line_bytes))
    to_next_strip = builder.mul(panel_bytes, I64(num_panels - 1))
    sums = Sums(emit, num_rows, 2 * num_panels)
    with emit.loop(builder.udiv(depth, I64(_UNROLL))) as index:
        offset = builder.mul(index, I64(_UNROLL * line_bytes))
        # Near its panel's end, a stream fetches the start of the panel that it will read next.
        ahead = builder.add(offset, I64(_PREFETCH_BYTES))
        is_past = builder.icmp_signed(">=", ahead, panel_bytes)
        ahead = builder.add(ahead, builder.select(is_past, to_next_strip, I64(0)))
        for step in range(_UNROLL):
            vectors = []
            for panel in panels:
                for byte in range(step * line_bytes, (step + 1) * line_bytes):
                    if byte % _LINE_BYTES == 0:
                        emit.prefetch(emit.at(emit.at(panel, ahead), byte))
                vectors += _widen(emit, stored, emit.at(emit.at(panel, offset), step * line_bytes))
            sums.add_products(
                emit.at(emit.at(source, index, _UNROLL), step), source_stride, vectors
            )
    for row, vector, value in sums:
        if stored is Format.INT8:
            value = builder.fmul(value, emit.load(emit.at(scales, vector * LANES)))
        emit.store(emit.at(emit.at(target, row, target_stride), vector * LANES), value)


_INT = types.int64


@primitive(types.void, _INT, _INT, FLOATS, _INT, _INT, _INT, FLOATS, FLOATS, _INT)
def _tile(emit: Emitter, stored: Value, num_rows: Value, *arguments: Value) -> None:
    bodies = {
        kind * 100 + rows: partial(_emit_tile, kind, rows)
        for kind in Format
        for rows in range(1, MATMUL_ROWS + 1)
        if kind is not Format.FP16 or WIDENS_FP16
    }
    key = emit.builder.add(emit.builder.mul(stored, I64(100)), num_rows)
    call_one_of(emit.builder, "matmul_tile", key, bodies, arguments)


@kernel
def multiply(op: Any, num_rows: int, first_strip: int, end_strip: int) -> None:
    """`target = source @ weights`, for some strips of the columns."""
    strip = strip_columns(num_rows)
    column_bytes = op.depth * WEIGHT_BYTES[op.format]
    # Rows are shared evenly among the tiles, so that no tile is left with too few.
    num_tiles = (num_rows + MATMUL_ROWS - 1) // MATMUL_ROWS
    tiles_in_block = max(2, _ROW_BLOCK_FLOATS // (op.depth * MATMUL_ROWS))
    num_blocks = (num_tiles + tiles_in_block - 1) // tiles_in_block
    for block in range(num_blocks):
        for column in range(first_strip * strip, end_strip * strip, strip):
            for tile in range(
                block * num_tiles // num_blocks, (block + 1) * num_tiles // num_blocks
            ):
                row = tile * num_rows // num_tiles
                _tile(
                    op.format,
                    (tile + 1) * num_rows // num_tiles - row,
                    floats(op.source) + row * op.source_stride,
                    op.source_stride,
                    op.depth,
                    op.weights + column * column_bytes,
                    floats(op.scales) + column,
                    floats(op.target) + (row * op.target_stride + column),
                    op.target_stride,
                )
