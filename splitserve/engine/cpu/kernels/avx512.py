"""Vector primitives in the AVX-512 instructions of CPUs that multiply bf16."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types

from splitserve.engine.cpu.kernels.emitter import F32, I8, I16, I32, I64, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import VECTOR, primitive
from splitserve.engine.cpu.records import TILE_ROW_BYTES

_INT = types.int64
_ALL_LANES, _CURRENT_ROUNDING = I16(-1), I32(4)
# 2**x on [0, 1), highest power first. Its error, 0.0001, is a twentieth of bf16's rounding.
_EXP2_SERIES = (0.07802452, 0.22606716, 0.69583356, 0.99992522)


def _select(emit: Emitter, left: Value, right: Value, element: Any, lanes: Iterable[int]) -> Value:
    """Those elements of two vectors, which are numbered as one."""
    kind = ir.VectorType(element, 8 * TILE_ROW_BYTES // element.width)
    indices = [I32(lane) for lane in lanes]
    order = ir.Constant(ir.VectorType(I32, len(indices)), indices)
    halves = (emit.builder.bitcast(half, kind) for half in (left, right))
    return emit.builder.bitcast(emit.builder.shuffle_vector(*halves, order), emit.vector)


@primitive(VECTOR, VECTOR)
def truncated_to_bf16(emit: Emitter, vector: Value) -> Value:
    mask = emit.constant(-(1 << 16), I32)
    bits = emit.builder.and_(emit.builder.bitcast(vector, mask.type), mask)
    return emit.builder.bitcast(bits, emit.vector)


@primitive(VECTOR, VECTOR, VECTOR)
def high_halves(emit: Emitter, first: Value, second: Value) -> Value:
    """The bits of 32 values, truncated to bf16."""
    return _select(emit, first, second, I16, range(1, 64, 2))


@primitive(VECTOR, VECTOR)
def from_int32(emit: Emitter, bits: Value) -> Value:
    return emit.builder.sitofp(emit.builder.bitcast(bits, emit.constant(0, I32).type), emit.vector)


@primitive(VECTOR, VECTOR, VECTOR)
def to_bf16(emit: Emitter, first: Value, second: Value) -> Value:
    """The bits of 32 values."""
    kind = ir.VectorType(I16, 32)  # LLVM reads this as bfloat, which llvmlite has no name for
    rounded = emit.call("x86.avx512bf16.cvtne2ps2bf16.512", kind, second, first)
    return emit.builder.bitcast(rounded, emit.vector)


def _interleave(half: int) -> Any:
    def interleave(emit: Emitter, even: Value, odd: Value) -> Value:
        return _select(emit, even, odd, I16, (16 * half + i // 2 + i % 2 * 32 for i in range(32)))

    return primitive(VECTOR, VECTOR, VECTOR)(interleave)


# Pairs of 16-bit values, one from each vector's first (or second) half.
pair_first_halves, pair_second_halves = _interleave(0), _interleave(1)


@primitive(VECTOR, VECTOR)
def pair_own_halves(emit: Emitter, vector: Value) -> Value:
    return _select(emit, vector, vector, I16, (i // 2 + i % 2 * 16 for i in range(32)))


@primitive(VECTOR, VECTOR, VECTOR, _INT)
def look_up_nibbles(emit: Emitter, table: Value, codes: Value, shift: Value) -> Value:
    """Each byte's low nibble, or high one if `shift` is 4, picks from 16 that `table` repeats."""
    builder, kind = emit.builder, ir.VectorType(I8, 64)
    shifts = emit.splat(builder.bitcast(builder.trunc(shift, I32), F32))
    words = (builder.bitcast(vector, emit.constant(0, I32).type) for vector in (codes, shifts))
    operands = (builder.bitcast(vector, kind) for vector in (table, builder.lshr(*words)))
    return builder.bitcast(emit.call("x86.avx512.permvar.qi.512", kind, *operands), emit.vector)


def _join_bytes(half: int) -> Any:
    def join(emit: Emitter, low: Value, high: Value) -> Value:
        lanes = (i // 16 * 16 + 8 * half + i % 16 // 2 + i % 2 * 64 for i in range(64))
        return _select(emit, low, high, I8, lanes)

    return primitive(VECTOR, VECTOR, VECTOR)(join)


# 16-bit values, from the first (or last) 8 bytes in each quarter of two vectors.
join_first_bytes, join_last_bytes = _join_bytes(0), _join_bytes(1)


def _byte_plane(byte: int, flip: int) -> Any:
    def plane(emit: Emitter, *vectors: Value) -> Value:
        # The first selection takes both planes, so that LLVM shares it between them.
        both = [4 * (i % 32) + i // 32 for i in range(64)]
        front, back = (_select(emit, vectors[i], vectors[i + 1], I8, both) for i in (0, 2))
        bits = _select(emit, front, back, I64, (4 * byte + i % 4 + i // 4 * 8 for i in range(8)))
        mask = emit.constant(flip * 0x01010101, I32)
        flipped = emit.builder.xor(emit.builder.bitcast(bits, mask.type), mask)
        return emit.builder.bitcast(flipped, emit.vector)

    return primitive(VECTOR, *[VECTOR] * 4)(plane)


# One byte of each of four vectors' 32-bit lanes: the lowest less 128, or the one above it.
low_bytes, high_bytes = _byte_plane(0, 0x80), _byte_plane(1, 0)


@primitive(VECTOR, VECTOR, VECTOR)
def larger_magnitude(emit: Emitter, left: Value, right: Value) -> Value:
    unsigned_maximum = I32(0b1011)
    rest = (unsigned_maximum, left, _ALL_LANES, _CURRENT_ROUNDING)
    return emit.call("x86.avx512.mask.range.ps.512", emit.vector, left, right, *rest)


@primitive(VECTOR, VECTOR)
def rough_exp2(emit: Emitter, x: Value) -> Value:
    """Zero at minus infinity. Below -126 the result is subnormal, which Intel's cores find slow."""
    rest, above_floor = (x, _ALL_LANES, _CURRENT_ROUNDING), I32(0b1001)
    fraction = emit.call("x86.avx512.mask.reduce.ps.512", emit.vector, x, above_floor, *rest)
    series = emit.constant(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = emit.fma(series, fraction, emit.constant(coefficient))
    return emit.call("x86.avx512.mask.scalef.ps.512", emit.vector, series, x, *rest)


@primitive(VECTOR, VECTOR)
def rough_reciprocal(emit: Emitter, x: Value) -> Value:
    """To 14 bits."""
    return emit.call("x86.avx512.rcp14.ps.512", emit.vector, x, x, _ALL_LANES)


@primitive(VECTOR, VECTOR, _INT, VECTOR)
def first_lanes(emit: Emitter, vector: Value, count: Value, others: Value) -> Value:
    """`count` lanes of `vector`, and then those of `others`. Any count is allowed."""
    builder, kind = emit.builder, emit.constant(0, I32).type
    counts = builder.bitcast(
        emit.splat(builder.bitcast(builder.trunc(count, I32), ir.FloatType())), kind
    )
    is_kept = builder.icmp_signed("<", ir.Constant(kind, list(range(16))), counts)
    return builder.select(is_kept, vector, others)
