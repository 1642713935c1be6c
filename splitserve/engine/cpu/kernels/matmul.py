"""Activations times packed weights.

A matrix is stored as panels of `PANEL_COLUMNS` output columns, each panel running along the
input, so a tile reads it as one stream. Weights stay in their stored type until they are in a
register, or in the scratch of the tiles that share them.
"""

from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from splitserve.engine.cpu.kernels import coded_bf16, int8, rotated_int8
from splitserve.engine.cpu.kernels.emitter import (
    F32,
    I8,
    I64,
    Emitter,
    Sums,
    Value,
    call_one_of,
)
from splitserve.engine.cpu.kernels.primitives import FLOATS, floats, ints, kernel, primitive
from splitserve.engine.cpu.records import (
    WEIGHT_BYTES,
    WHOLE_SHARE,
    Batch,
    Format,
    Model,
    Op,
    column_bytes,
)
from splitserve.engine.cpu.target import (
    HAS_VNNI,
    LANES,
    LOOKS_UP_BYTES,
    MATMUL_ROWS,
    PANEL_COLUMNS,
    WIDENS_FP16,
)

_UNROLL = 4 if LANES == 8 else 1  # LLVM spills a tile of 12 rows if it is unrolled
_LINE_BYTES = 64
# Ahead of the reads, in all of a tile's panels together. Zen 3 slows with more, Zen 5 with less.
_PREFETCH_BYTES = 2560 if LANES == 8 else 8192
_MEMORY_BOUND_ROWS = 6  # up to here, a product waits for its weights
_ROW_BLOCK_BYTES = 384 * 1024  # of activations that stay in L2 while the weights pass
# Decoding 12-bit weights competes with the multiply-adds, so AVX2's tiles of 6 rows share one
# decoded panel. A block of rows may then have this many tiles, even if they do not fit in L2.
_SHARES_PANELS = LOOKS_UP_BYTES and LANES == 8
_SHARING_TILES = 8
_IS_COMPILED = {
    Format.FP16: WIDENS_FP16,
    Format.ROTATED_INT8: HAS_VNNI,
    Format.CODED_BF16: LOOKS_UP_BYTES,
}
_INT8_TILES = {
    Format.INT8: int8.emit_int8_tile,
    Format.ROTATED_INT8: rotated_int8.emit_rotated_tile,
}


def _strip_columns(stored: int, num_rows: int) -> int:
    """One or two rows take a cache line of weights for each input, from several panels if need be.

    With less, they would wait for the latency of their sums. Each panel is a stream from memory:
    Zen 3 (AVX2) reads four fastest, and Zen 5 (AVX-512) as few as can be.
    """
    if num_rows > 2:
        return PANEL_COLUMNS
    if num_rows == 1 and LANES == 8:
        return 4 * PANEL_COLUMNS
    # An int8 line holds two inputs or more, so it is no shorter than a 16-bit one.
    return max(PANEL_COLUMNS, _LINE_BYTES // max(WEIGHT_BYTES[stored], 2))


def _turn_bytes(stored: int) -> int:
    """Of a panel, that one turn of a tile's loop reads."""
    if stored == Format.INT8:
        return int8.LINE_BYTES
    if stored == Format.ROTATED_INT8:
        return rotated_int8.LINE_BYTES
    if stored == Format.CODED_BF16:
        return coded_bf16.TURN_BYTES
    return _UNROLL * PANEL_COLUMNS * WEIGHT_BYTES[stored]


strip_columns, turn_bytes_of = kernel(_strip_columns), kernel(_turn_bytes)
column_bytes_of = kernel(column_bytes)


def _widen(emit: Emitter, stored: Format, line: Value) -> list[Value]:
    """One input's weights in a panel, as two vectors."""
    if stored is Format.BF16:
        return emit.load_bf16(line)
    halves = (line, emit.at(line, LANES * WEIGHT_BYTES[stored]))
    if stored is Format.FP16:
        return [emit.builder.fpext(emit.load(half, ir.HalfType()), emit.vector) for half in halves]
    return [emit.load(half, F32) for half in halves]


def _emit_tile(stored: Format, num_rows: int, builder: Any, *arguments: Value) -> None:
    source, source_stride, depth, weights, panel_bytes, target, target_stride = arguments[:7]
    # Turn i of the loop prefetches at `weights + lead + i * pace` and at `kv + i * kv_pace`.
    lead, pace, kv, kv_pace = arguments[7:]
    emit = Emitter(builder, LANES)
    num_panels = _strip_columns(stored, num_rows) // PANEL_COLUMNS
    first = builder.inttoptr(weights, I8.as_pointer())
    panels = [emit.at(first, panel_bytes, panel) for panel in range(num_panels)]
    targets = [emit.at(target, row, target_stride) for row in range(num_rows)]
    to_next_strip = builder.mul(panel_bytes, I64(num_panels - 1))
    turn_bytes = _turn_bytes(stored)

    def prefetch(turn: Value) -> None:
        ahead = builder.add(lead, builder.mul(turn, pace))
        if num_panels > 1:
            # Near its panel's end, a stream fetches the start of the panel that it reads next.
            is_past = builder.icmp_signed(">=", ahead, panel_bytes)
            ahead = builder.add(ahead, builder.select(is_past, to_next_strip, I64(0)))
        if num_rows > 2:
            emit.prefetch(emit.at(builder.inttoptr(kv, I8.as_pointer()), turn, kv_pace), level=2)
        for byte, panel in product(range(0, turn_bytes, _LINE_BYTES), panels):
            emit.prefetch(emit.at(emit.at(panel, ahead), byte))

    if emit_int8_tile := _INT8_TILES.get(stored):
        sources = [emit.at(source, row, source_stride) for row in range(num_rows)]
        emit_int8_tile(emit, sources, depth, panels, targets, prefetch)
        return
    sums = Sums(emit, num_rows, 2 * num_panels)
    if stored is Format.CODED_BF16:
        coded_bf16.add_coded_products(emit, sums, source, source_stride, depth, panels, prefetch)
    else:
        with emit.loop(builder.udiv(depth, I64(_UNROLL))) as turn:
            prefetch(turn)
            for step in range(_UNROLL):
                offset = builder.mul(turn, I64(turn_bytes))
                lines = [emit.at(emit.at(p, offset), step * turn_bytes // _UNROLL) for p in panels]
                vectors = [vector for line in lines for vector in _widen(emit, stored, line)]
                inputs = emit.at(emit.at(source, turn, _UNROLL), step)
                sums.add_products(inputs, source_stride, vectors)
    for row, vector, value in sums:
        emit.store(emit.at(targets[row], vector * LANES), value)


_INT = types.int64


@primitive(types.void, _INT, _INT, FLOATS, _INT, _INT, _INT, _INT, FLOATS, *[_INT] * 5)
def _tile(emit: Emitter, stored: Value, num_rows: Value, *arguments: Value) -> None:
    bodies = {
        kind * 100 + rows: partial(_emit_tile, kind, rows)
        for kind in Format
        for rows in range(1, MATMUL_ROWS + 1)
        if _IS_COMPILED.get(kind, True)
    }
    key = emit.builder.add(emit.builder.mul(stored, I64(100)), num_rows)
    call_one_of(emit.builder, "matmul_tile", key, bodies, arguments)


@kernel
def _kv_pieces(
    op: Op, model: Model, batch: Batch, num_rows: int, num_tiles: int, turns: int
) -> tuple[int, int, int]:
    """The KV blocks to prefetch (the first, and how many), and the pieces to cut each into.

    Each tile fetches one piece, at most a line for each turn of its loop. A product of a few
    rows fetches nothing, since it already waits for memory.
    """
    first = batch.num_fetched_blocks * op.fetch_from // WHOLE_SHARE
    end = batch.num_fetched_blocks * op.fetch_to // WHOLE_SHARE
    count = end - first if num_rows > _MEMORY_BOUND_ROWS else 0
    fewest = (model.layer_bytes - 1) // (turns * _LINE_BYTES) + 1
    return first, count, max(num_tiles // max(count, 1), fewest)


@kernel
def multiply(
    op: Op,
    model: Model,
    batch: Batch,
    num_rows: int,
    first_strip: int,
    end_strip: int,
    scratch: int,
) -> None:
    """`target = source @ weights`, for some strips of the columns."""
    strip = strip_columns(op.format, num_rows)
    panel_bytes = PANEL_COLUMNS * column_bytes_of(op.format, op.depth)
    # Rows are shared evenly among the tiles, so that no tile is left with too few.
    num_tiles = (num_rows + MATMUL_ROWS - 1) // MATMUL_ROWS
    input_bytes = 1 if op.format == Format.ROTATED_INT8 else 2 if op.format == Format.INT8 else 4
    is_shared = _SHARES_PANELS and op.format == Format.CODED_BF16 and num_tiles > 1
    fewest_tiles = _SHARING_TILES if is_shared else 2
    tiles_in_block = max(fewest_tiles, _ROW_BLOCK_BYTES // (input_bytes * op.depth * MATMUL_ROWS))
    num_blocks = (num_tiles + tiles_in_block - 1) // tiles_in_block
    read_as = Format.FP32.value if is_shared else op.format
    turns = PANEL_COLUMNS * column_bytes_of(read_as, op.depth) // turn_bytes_of(read_as)
    num_strips = op.width // strip
    first_kv, num_kv, num_pieces = _kv_pieces(
        op, model, batch, num_rows, num_tiles * num_strips, turns
    )
    block_bytes = model.block_stride * model.kv_item_bytes
    piece_bytes = model.layer_bytes // num_pieces
    piece_pace = (piece_bytes + turns - 1) // turns
    for block in range(num_blocks):
        first_tile = block * num_tiles // num_blocks
        count = (block + 1) * num_tiles // num_blocks - first_tile
        # The tiles that pass over a panel each fetch a part of the next, so memory is never idle.
        part_bytes = panel_bytes // count
        pace = (part_bytes + turns - 1) // turns
        lead = panel_bytes if count > 1 else _PREFETCH_BYTES * PANEL_COLUMNS // strip
        rows, spare = num_rows // num_tiles, num_rows % num_tiles
        kv_block, piece = divmod(first_tile * num_strips + first_strip * count, num_pieces)
        for column in range(first_strip * strip, end_strip * strip, strip):
            weights = op.weights + column // PANEL_COLUMNS * panel_bytes
            panel = weights
            if _SHARES_PANELS and is_shared:  # the constant keeps it from other CPUs
                coded_bf16.widen_panel(weights, op.depth, floats(scratch))
                panel = scratch
            for tile in range(first_tile, first_tile + count):
                row = tile * rows + min(tile, spare)
                kv, kv_pace = weights, 0
                if kv_block < num_kv:
                    kv = op.kv + block_bytes * ints(batch.tables)[first_kv + kv_block]
                    kv, kv_pace = kv + piece * piece_bytes, piece_pace
                    piece += 1
                    if piece == num_pieces:
                        kv_block, piece = kv_block + 1, 0
                _tile(
                    read_as,
                    rows + (tile < spare),
                    floats(op.source) + row * op.source_stride,
                    op.source_stride,
                    op.depth,
                    panel,
                    panel_bytes,
                    floats(op.target) + (row * op.target_stride + column),
                    op.target_stride,
                    weights - panel + lead + (tile - first_tile) * part_bytes,
                    pace,
                    kv,
                    kv_pace,
                )
