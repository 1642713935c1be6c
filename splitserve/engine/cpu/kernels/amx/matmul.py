"""Activations times bf16 or int8 weights, in tiles.

A panel of weights is 32 columns: two tiles for each step along the inputs, then their scales.
Every term of an activation (see `activations.py`) has sums of its own, taken in the order of the
steps, so a result does not depend on the rows beside it.
"""

import math

from splitserve.engine.cpu.kernels.amx.streaming import LEAD_BYTES, fetch_until
from splitserve.engine.cpu.kernels.amx.tiles import add_block_products, take_block_sums
from splitserve.engine.cpu.kernels.amx.vectors import from_int32, rough_exp2, rough_reciprocal
from splitserve.engine.cpu.kernels.primitives import (
    Pointer,
    Vector,
    exp,
    floats,
    fma,
    inlined,
    kernel,
    larger,
    load,
    prefetch,
    splat,
    store,
)
from splitserve.engine.cpu.records import (
    BLOCK_TILE_ROWS,
    SCALES_BYTES,
    STEP_BYTES,
    TILE_PANEL_COLUMNS,
    TILE_ROW_BYTES,
    TILE_ROWS,
    Ending,
    Format,
    Model,
    Op,
)


@inlined
def _sum_of_terms(op: Op, sums: Pointer) -> Vector:
    if op.format == Format.BF16:
        return load(sums) + (load(sums + TILE_PANEL_COLUMNS) + load(sums + 2 * TILE_PANEL_COLUMNS))
    if op.num_terms == 1:
        return from_int32(load(sums))
    return fma(from_int32(load(sums + TILE_PANEL_COLUMNS)), splat(256), from_int32(load(sums)))


@inlined
def _silu(op: Op, x: Vector) -> Vector:
    if op.format == Format.BF16:
        return x / (splat(1) + exp(splat(0) - x))
    power = larger(splat(-100), x * splat(-math.log2(math.e)))
    return x * rough_reciprocal(splat(1) + rough_exp2(power))


@inlined
def _finish(
    op: Op, model: Model, sums: int, panel: int, scales: int, first_row: int, end_row: int
) -> None:
    """Scale a block's sums and store them, prefetching where the next panel's will go."""
    left_scales, right_scales = load(floats(scales)), load(floats(scales) + 16)
    panel_bytes = 2 * TILE_PANEL_COLUMNS * (1 if op.ending == Ending.SWIGLU else 2)
    for row in range(first_row, end_row):
        scale = splat(floats(model.row_scales)[row])
        left = _sum_of_terms(op, floats(sums)) * scale * left_scales
        right = _sum_of_terms(op, floats(sums) + 16) * scale * right_scales
        sums += 4 * TILE_PANEL_COLUMNS * op.num_terms
        target = op.target + 4 * row * op.target_stride + panel * panel_bytes
        prefetch(target + panel_bytes)
        if op.ending == Ending.SWIGLU:
            store(floats(target), _silu(op, left) * right)
            continue
        prefetch(target + panel_bytes + 64)
        if op.ending == Ending.ADD:
            left, right = left + load(floats(target)), right + load(floats(target) + 16)
        store(floats(target), left)
        store(floats(target) + 16, right)


@kernel
def multiply_tiles(
    op: Op, model: Model, num_rows: int, first_panel: int, end_panel: int, sums: int
) -> None:
    """A block is finished only after the next one's products, so that nothing waits for a tile."""
    is_int8 = op.format == Format.INT8
    num_steps = op.depth * (1 if is_int8 else 2) // TILE_ROW_BYTES
    panel_bytes = num_steps * STEP_BYTES + SCALES_BYTES
    block_rows = BLOCK_TILE_ROWS // op.num_terms
    num_blocks = (num_rows + block_rows - 1) // block_rows
    pace = panel_bytes // (num_steps * num_blocks)
    # The first block reads a whole panel, while all of them share the fetching of the next.
    lead = LEAD_BYTES + (panel_bytes if num_blocks > 1 else 0)
    fetched = op.weights + first_panel * panel_bytes + LEAD_BYTES
    last_panel, last_scales, first_row, end_row = 0, op.weights, 0, 0
    for panel in range(first_panel, end_panel):
        weights = op.weights + panel * panel_bytes
        goal = weights + lead
        for block in range(num_blocks):
            source = op.source + block * num_steps * STEP_BYTES
            count = min(block_rows, num_rows - block * block_rows)
            is_tall = count * op.num_terms > TILE_ROWS
            for step in range(0, num_steps * STEP_BYTES, STEP_BYTES):
                add_block_products(is_int8, is_tall, source + step, weights + step)
                goal += pace
                fetched = fetch_until(fetched, goal)
            _finish(op, model, sums, last_panel, last_scales, first_row, end_row)
            take_block_sums(is_tall, sums)
            last_panel, last_scales = panel, weights + num_steps * STEP_BYTES
            first_row, end_row = block * block_rows, block * block_rows + count
    _finish(op, model, sums, last_panel, last_scales, first_row, end_row)
