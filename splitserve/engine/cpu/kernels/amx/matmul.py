"""Activations times bf16 or int8 weights, in tiles.

`tile_weights.py` and `activations.py` lay out the operands. A step multiplies 64 bytes of inputs.
Every term of an activation has sums of its own, taken in the order of the steps, so a result does
not depend on the rows beside it.
"""

import math

from splitserve.engine.cpu.kernels.amx.tiles import add_block_products, take_block_sums
from splitserve.engine.cpu.kernels.avx512 import (
    from_int32,
    join_first_bytes,
    join_last_bytes,
    look_up_nibbles,
    rough_exp2,
    rough_reciprocal,
)
from splitserve.engine.cpu.kernels.primitives import (
    Pointer,
    Vector,
    exp,
    floats,
    fma,
    inlined,
    ints,
    kernel,
    larger,
    load,
    prefetch,
    splat,
    store,
    store_byte,
)
from splitserve.engine.cpu.records import (
    BLOCK_SUMS_BYTES,
    BLOCK_TILE_ROWS,
    CHUNK_INPUTS,
    STEP_BYTES,
    TILE_BYTES,
    TILE_PANEL_COLUMNS,
    TILE_ROW_BYTES,
    TILE_ROWS,
    Ending,
    Format,
    Model,
    Op,
    chunk_bytes,
)

_EXPANDED_BYTES = 2 * STEP_BYTES  # a chunk of bf16 weights, as tiles
_LEAD_BYTES = 1536  # of prefetching, in each stream

chunk_bytes_of = kernel(chunk_bytes)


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
def _finish(op: Op, model: Model, sums: int, panel: int, first_row: int, end_row: int) -> None:
    """Scale a block's sums and store them, prefetching where the next panel's will go."""
    left_scales = right_scales = splat(1)
    if op.format == Format.INT8:
        scales = floats(op.side_table) + TILE_PANEL_COLUMNS * panel
        left_scales, right_scales = load(scales), load(scales + 16)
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


@inlined
def _expand(op: Op, stored: int, tiles: int, place: int, correction: int) -> int:
    """Write a chunk of bf16 weights as four tiles, which are at `place` among the matrix's.

    `correction` is the index in the side table of the next to apply. Returns that of the next left.
    """
    high_bytes = load(floats(op.side_table))
    for row in range(TILE_ROWS):
        lines = floats(stored + row * op.weights_stride)
        for step in range(2):
            low = load(lines + 16 * (1 + step))
            high = look_up_nibbles(high_bytes, load(lines), 4 * step)
            target = tiles + step * STEP_BYTES + row * TILE_ROW_BYTES
            store(floats(target), join_first_bytes(low, high))
            store(floats(target + TILE_BYTES), join_last_bytes(low, high))
    corrections = ints(op.side_table)
    while corrections[correction] >> 8 < place + _EXPANDED_BYTES:
        store_byte(tiles + (corrections[correction] >> 8) - place, corrections[correction])
        correction += 1
    return correction


@inlined
def _fetch_until(op: Op, fetched: int, goal: int) -> int:
    """Prefetch every stream from one address of the first to another. Returns where it stopped.

    A quarter of a line stands for four streams. All 16 at once would leave the tiles' own loads
    no buffer for their misses.
    """
    while fetched < goal:
        first = fetched + (fetched & 48) // 4 * op.weights_stride
        for row in range(4):
            prefetch(first + row * op.weights_stride)
        fetched += 16
    return fetched


@kernel
def multiply_tiles(
    op: Op, model: Model, num_rows: int, first_panel: int, end_panel: int, sums: int
) -> None:
    """Vectors and tiles never wait for each other's stores: bf16 weights are expanded a chunk
    early, and a block's sums are finished only after the next block's products.
    """
    is_int8, num_chunks = op.format == Format.INT8, op.depth // CHUNK_INPUTS
    stored_bytes, expanded = chunk_bytes_of(op.format), sums + BLOCK_SUMS_BYTES
    panel_bytes, block_rows = num_chunks * stored_bytes, BLOCK_TILE_ROWS // op.num_terms
    num_blocks = (num_rows + block_rows - 1) // block_rows
    # A lone block needs no chunk twice, so a few places take turns and stay in L1.
    ring = -1 if num_blocks > 1 else 3
    # The first block reads a whole panel, while all of them share the fetching of the next.
    lead = _LEAD_BYTES + (panel_bytes if num_blocks > 1 else 0)
    pace = (stored_bytes + num_blocks - 1) // num_blocks
    fetched = op.weights + first_panel * panel_bytes + _LEAD_BYTES
    correction = 0 if is_int8 else ints(op.side_table + TILE_ROW_BYTES)[first_panel]
    last_panel = first_row = end_row = 0
    for panel in range(first_panel, end_panel):
        weights, source = op.weights + panel * panel_bytes, op.source
        goal, place = weights + lead, panel * num_chunks * _EXPANDED_BYTES
        if is_int8:
            prefetch(op.side_table + 4 * TILE_PANEL_COLUMNS * panel)
            prefetch(op.side_table + 4 * TILE_PANEL_COLUMNS * panel + 64)
        for block in range(num_blocks):
            count = min(block_rows, num_rows - block * block_rows)
            is_tall = count * op.num_terms > TILE_ROWS
            for chunk in range(0 if is_int8 or block else -1, num_chunks):
                if is_int8:
                    stored = weights + chunk * stored_bytes
                    add_block_products(True, is_tall, source, stored, op.weights_stride, 64)
                    source += STEP_BYTES
                else:
                    if block == 0 and chunk + 1 < num_chunks:
                        stored = weights + (chunk + 1) * stored_bytes
                        tiles = expanded + ((chunk + 1) & ring) * _EXPANDED_BYTES
                        correction = _expand(op, stored, tiles, place, correction)
                        place += _EXPANDED_BYTES
                    if chunk < 0:
                        continue
                    for step in range(2):
                        tiles = expanded + (chunk & ring) * _EXPANDED_BYTES + step * STEP_BYTES
                        add_block_products(False, is_tall, source, tiles, 64, TILE_BYTES)
                        source += STEP_BYTES
                        fetched = _fetch_until(op, fetched, goal + (step + 1) * pace // 3)
                goal += pace
                fetched = _fetch_until(op, fetched, goal)
            _finish(op, model, sums, last_panel, first_row, end_row)
            take_block_sums(is_tall, sums)
            last_panel, first_row, end_row = panel, block * block_rows, block * block_rows + count
    _finish(op, model, sums, last_panel, first_row, end_row)
