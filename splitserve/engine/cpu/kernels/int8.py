"""The fast mode's products: int8 weights times int16 activations, two inputs an instruction.

In a panel, a line holds each column's weights for a pair of inputs. After the lines of
`GROUP_INPUTS` inputs comes one with their scales, in bf16. A row of activations has one scale.
Sums within a group are exact integers and the groups are added in order, so here too a result
does not depend on the tile that computed it.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from splitserve.engine.cpu.kernels.emitter import I8, I16, I32, I64, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import (
    FLOATS,
    VECTOR,
    VECTOR_LANES,
    Vector,
    floats,
    fma,
    inlined,
    kernel,
    larger,
    largest_lane,
    load,
    primitive,
    splat,
    store,
)
from splitserve.engine.cpu.records import GROUP_INPUTS, Op
from splitserve.engine.cpu.target import FEATURES, LANES, PANEL_COLUMNS

LINE_BYTES = 2 * PANEL_COLUMNS
_PAIRS = GROUP_INPUTS // 2
# Adding this rounds a float to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23
_FEATURE, _INSTRUCTION = {
    8: ("+avx2", "x86.avx2.pmadd.wd"),
    16: ("+avx512bw", "x86.avx512.pmaddw.d.512"),
}[LANES]


def _store_low_bits(element: Any) -> Any:
    def store_low(emit: Emitter, target: Value, vector: Value) -> None:
        bits = emit.builder.bitcast(vector, emit.constant(0, I32).type)
        emit.store(target, emit.builder.trunc(bits, emit.constant(0, element).type))

    return primitive(types.void, FLOATS, VECTOR)(store_low)


store_low_bytes, _store_low_halves = _store_low_bits(I8), _store_low_bits(I16)


@inlined
def magnitude(vector: Vector) -> Vector:
    return larger(vector, splat(0) - vector)


@kernel
def quantize(op: Op, first_row: int, end_row: int) -> None:
    """A row of `target` is the source's values as int16, and then their scale."""
    for row in range(first_row, end_row):
        source = floats(op.source) + row * op.source_stride
        target = floats(op.target) + row * op.target_stride
        top = splat(1e-20)
        for i in range(0, op.depth, VECTOR_LANES):
            top = larger(top, magnitude(load(source + i)))
        scale = largest_lane(top) / splat(2**15 - 1)
        inverse = splat(1) / scale
        for i in range(0, op.depth, VECTOR_LANES):
            _store_low_halves(target + i // 2, fma(load(source + i), inverse, splat(ROUNDER)))
        store(target + op.depth // 2, scale)


def _multiply_pairs(emit: Emitter, left: Value, right: Value) -> Value:
    """In each 32-bit lane, the sum of the two products of its int16s.

    Where the CPU has VNNI, LLVM joins this and the addition that follows into one instruction.
    """
    builder, sums = emit.builder, emit.constant(0, I32).type
    if _FEATURE in FEATURES.split(","):
        return emit.call(_INSTRUCTION, sums, left, right)
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    halves = (ir.Constant(sums, [I32(2 * lane + odd) for lane in range(LANES)]) for odd in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))


def emit_int8_tile(
    emit: Emitter,
    sources: list[Value],
    depth: Value,
    panels: list[Value],
    targets: list[Value],
    prefetch: Callable[[Value], None],
) -> None:
    """`sources` and `targets` are the tile's rows. `prefetch` is called with each line's index."""
    builder, words = emit.builder, Emitter(emit.builder, 2 * LANES)
    zero, word_type = emit.constant(0, I32), words.constant(0, I16).type
    places = list(product(range(len(sources)), range(2 * len(panels))))
    # Integer sums fill the registers, so those in fp32 are kept in the target.
    totals = {(row, i): emit.at(targets[row], i * LANES) for row, i in places}
    sums = {place: cgutils.alloca_once(builder, zero.type) for place in places}
    for total in totals.values():
        emit.store(total, emit.constant(0))

    with emit.loop(builder.udiv(depth, I64(GROUP_INPUTS))) as group:
        first_line = builder.mul(group, I64(_PAIRS + 1))
        for slot in sums.values():
            builder.store(zero, slot)
        with emit.loop(I64(_PAIRS)) as pair:
            line = builder.add(first_line, pair)
            prefetch(line)
            weights = [
                builder.sext(words.load(emit.at(emit.at(p, line, LINE_BYTES), half), I8), word_type)
                for p, half in product(panels, (0, LINE_BYTES // 2))
            ]
            for row, source in enumerate(sources):
                both = builder.load(emit.at(emit.at(source, group, _PAIRS), pair))
                inputs = builder.bitcast(emit.splat(both), word_type)
                for i, vector in enumerate(weights):
                    products = _multiply_pairs(emit, inputs, vector)
                    builder.store(builder.add(builder.load(sums[row, i]), products), sums[row, i])
        line = builder.add(first_line, I64(_PAIRS))
        prefetch(line)
        scales = [half for p in panels for half in emit.load_bf16(emit.at(p, line, LINE_BYTES))]
        for (row, i), total in totals.items():
            found = builder.sitofp(builder.load(sums[row, i]), emit.vector)
            emit.store(total, emit.fma(found, scales[i], emit.load(total)))

    for (row, _), total in totals.items():
        scale = builder.load(emit.at(sources[row], builder.udiv(depth, I64(2))))
        emit.store(total, builder.fmul(emit.load(total), emit.splat(scale)))
