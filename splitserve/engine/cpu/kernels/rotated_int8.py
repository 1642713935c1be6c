"""The fast mode's products with AVX-512 VNNI: bytes times bytes, four inputs an instruction.

Both sides are rotated as `hadamard.py` says, and have one scale for all their inputs. In a panel, a
line holds each column's weights for four inputs, and the last line their scales. The instruction
takes one side as unsigned, so weights are stored 128 too high, and each sum starts too low by what
that adds. Sums are exact integers, so a result does not depend on the tile that computed it.
"""

from collections.abc import Callable

from numba.core import cgutils

from splitserve.engine.cpu.kernels.emitter import I32, I64, Emitter, Value
from splitserve.engine.cpu.kernels.hadamard import hadamard
from splitserve.engine.cpu.kernels.int8 import ROUNDER, magnitude, store_low_bytes
from splitserve.engine.cpu.kernels.primitives import (
    VECTOR_LANES,
    first_lane,
    floats,
    fma,
    kernel,
    larger,
    largest_lane,
    load,
    splat,
    store,
    sum_of_lanes,
)
from splitserve.engine.cpu.records import WEIGHT_OFFSET, Op
from splitserve.engine.cpu.target import LANES, PANEL_COLUMNS

LINE_BYTES = 4 * PANEL_COLUMNS


@kernel
def rotate_and_quantize(op: Op, first_row: int, end_row: int) -> None:
    """A row of `target` is the rotated values as int8, then their scale, then their sum."""
    for row in range(first_row, end_row):
        source = floats(op.source) + row * op.source_stride
        target = floats(op.target) + row * op.target_stride
        top = splat(1e-20)
        for i in range(0, op.depth, 64):
            part = source + i
            a, b, c, d = hadamard(load(part), load(part + 16), load(part + 32), load(part + 48))
            store(target + i, a)
            store(target + (i + 16), b)
            store(target + (i + 32), c)
            store(target + (i + 48), d)
            front, back = larger(magnitude(a), magnitude(b)), larger(magnitude(c), magnitude(d))
            top = larger(top, larger(front, back))
        scale = largest_lane(top) / splat(127)
        inverse, total = splat(1) / scale, splat(0)
        for i in range(0, op.depth, VECTOR_LANES):  # the bytes land on floats already read
            rounded = fma(load(target + i), inverse, splat(ROUNDER))
            store_low_bytes(target + i // 4, rounded)
            total = total + (rounded - splat(ROUNDER))
        target[op.depth // 4] = first_lane(scale)
        target[op.depth // 4 + 1] = sum_of_lanes(total)


def emit_rotated_tile(
    emit: Emitter,
    sources: list[Value],
    depth: Value,
    panels: list[Value],
    targets: list[Value],
    prefetch: Callable[[Value], None],
) -> None:
    """As `emit_int8_tile`."""
    builder, kind = emit.builder, emit.constant(0, I32).type
    num_lines = builder.udiv(depth, I64(4))
    halves = [emit.at(panel, half) for panel in panels for half in (0, LINE_BYTES // 2)]
    ends, sums = [emit.at(source, num_lines) for source in sources], []
    for end in ends:
        total = builder.fptosi(emit.splat(builder.load(emit.at(end, 1))), kind)
        start = builder.mul(total, emit.constant(-WEIGHT_OFFSET, I32))
        sums.append([cgutils.alloca_once_value(builder, start) for _ in halves])

    with emit.loop(num_lines) as line:
        prefetch(line)
        weights = [emit.load(emit.at(half, line, LINE_BYTES), I32) for half in halves]
        for source, slots in zip(sources, sums, strict=True):
            inputs = builder.bitcast(emit.splat(builder.load(emit.at(source, line))), kind)
            for slot, vector in zip(slots, weights, strict=True):
                operands = builder.load(slot), vector, inputs
                builder.store(emit.call("x86.avx512.vpdpbusd.512", kind, *operands), slot)

    prefetch(num_lines)
    scales = [emit.load(emit.at(half, num_lines, LINE_BYTES)) for half in halves]
    for end, target, slots in zip(ends, targets, sums, strict=True):
        row_scale = emit.splat(builder.load(end))
        for i, (slot, scale) in enumerate(zip(slots, scales, strict=True)):
            found = builder.fmul(builder.sitofp(builder.load(slot), emit.vector), scale)
            emit.store(emit.at(target, i * LANES), builder.fmul(found, row_scale))
