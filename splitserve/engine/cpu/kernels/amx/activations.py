"""From rows of fp32 activations to the left operand of a product in tiles.

An activation becomes `num_terms` numbers that a tile can multiply, each in a tile row of its own:

- For bf16 weights, three bf16 values whose sum is exactly the activation.
- For int8 weights, one byte, or a low byte and a high one. A tile's sums run over all the inputs,
  so a row and a column have only one scale each. To make that accurate, both are first rotated as
  `kernels/hadamard.py` says.

A block is as many tokens as fit 32 tile rows. It holds 64 bytes of each row, then the next 64.
"""

import math

from splitserve.engine.cpu.kernels.avx512 import (
    high_bytes,
    high_halves,
    larger_magnitude,
    low_bytes,
    truncated_to_bf16,
)
from splitserve.engine.cpu.kernels.hadamard import hadamard
from splitserve.engine.cpu.kernels.primitives import (
    Pointer,
    Vector,
    first_lane,
    floats,
    fma,
    inlined,
    kernel,
    largest_lane,
    load,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)
from splitserve.engine.cpu.records import (
    BLOCK_TILE_ROWS,
    STEP_BYTES,
    TILE_ROW_BYTES,
    Format,
    Model,
    Op,
)

# Adding this rounds a float to a whole number, and leaves 128 more than that in the low bits.
_ROUNDER = 1.5 * 2**23 + 128


@inlined
def _weighted(op: Op, source: Pointer, index: int) -> Vector:
    values = load(source + index)
    return values * load(floats(op.weights) + index) if op.weights else values


@inlined
def _split(op: Op, source: Pointer, ahead: int, target: int) -> None:
    for i in range(0, op.depth, 32):
        prefetch(ahead + 4 * i)
        prefetch(ahead + 4 * i + 64)
        first, second = _weighted(op, source, i), _weighted(op, source, i + 16)
        for term in range(3):
            store(floats(target + term * TILE_ROW_BYTES), high_halves(first, second))
            first, second = first - truncated_to_bf16(first), second - truncated_to_bf16(second)
        target += STEP_BYTES


@inlined
def _round(op: Op, source: Pointer, ahead: int, mixed: Pointer, target: int) -> Vector:
    """Returns the row's scale."""
    top = splat(1e-20)
    for i in range(0, op.depth, 64):
        for line in range(4):
            prefetch(ahead + 4 * i + 64 * line)
        a, b = _weighted(op, source, i), _weighted(op, source, i + 16)
        c, d = _weighted(op, source, i + 32), _weighted(op, source, i + 48)
        a, b, c, d = hadamard(a, b, c, d)
        store(mixed + i, a)
        store(mixed + (i + 16), b)
        store(mixed + (i + 32), c)
        store(mixed + (i + 48), d)
        top = larger_magnitude(
            top, larger_magnitude(larger_magnitude(a, b), larger_magnitude(c, d))
        )
    scale = largest_lane(top) * splat(1 / 127 if op.num_terms == 1 else 1 / (127 * 256))
    inverse = splat(1) / scale
    for i in range(0, op.depth, 64):
        a = fma(load(mixed + i), inverse, splat(_ROUNDER))
        b = fma(load(mixed + (i + 16)), inverse, splat(_ROUNDER))
        c = fma(load(mixed + (i + 32)), inverse, splat(_ROUNDER))
        d = fma(load(mixed + (i + 48)), inverse, splat(_ROUNDER))
        store(floats(target), low_bytes(a, b, c, d))
        if op.num_terms == 2:
            store(floats(target + TILE_ROW_BYTES), high_bytes(a, b, c, d))
        target += STEP_BYTES
    return scale


@kernel
def to_terms(op: Op, model: Model, first_row: int, end_row: int, scratch: int) -> None:
    """With `weights`, the rows are RMS-normed on the way. A row's scale is applied to its sums."""
    block_rows = BLOCK_TILE_ROWS // op.num_terms
    block_bytes = BLOCK_TILE_ROWS * op.depth * (1 if op.format == Format.INT8 else 2)
    for row in range(first_row, end_row):
        source = floats(op.source) + row * op.source_stride
        block, within = divmod(row, block_rows)
        target = op.target + block * block_bytes + within * op.num_terms * TILE_ROW_BYTES
        scale = splat(1)
        if op.weights:
            even = odd = splat(0)
            for i in range(0, op.depth, 32):
                first, second = load(source + i), load(source + (i + 16))
                even, odd = fma(first, first, even), fma(second, second, odd)
            mean_square = sum_of_lanes(even + odd) / model.width
            scale = splat(1 / math.sqrt(mean_square + model.norm_epsilon))
        ahead = op.source + 4 * min(row + 2, end_row - 1) * op.source_stride
        if op.format == Format.INT8:
            scale = scale * _round(op, source, ahead, floats(scratch), target)
        else:
            _split(op, source, ahead, target)
        floats(model.row_scales)[row] = first_lane(scale)
