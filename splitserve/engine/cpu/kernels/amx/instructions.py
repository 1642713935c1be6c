"""AMX's instructions, and the AVX-512 ones that every CPU with AMX has, as kernel primitives.

There are eight tile registers, each of 16 rows of 64 bytes. Here 0 to 3 hold sums, 4 and 5 the
left operand, and 6 and 7 the right one, whose 32-bit lanes each hold neighbouring inputs of one
column. A sum depends only on its own row and column, so unused ones may hold anything.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from splitserve.engine.cpu.kernels.emitter import I8, I16, I32, I64, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import VECTOR, primitive
from splitserve.engine.cpu.records import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS

_INT, _VOID = types.int64, ir.VoidType()
_ALL_LANES, _CURRENT_ROUNDING = I16(-1), I32(4)
# 2**x on [0, 1), highest power first. Its error, 0.0001, is a twentieth of bf16's rounding.
_EXP2_SERIES = (0.07802452, 0.22606716, 0.69583356, 0.99992522)


def _call(emit: Emitter, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(emit.builder.module, kind, f"llvm.{name}")
    return emit.builder.call(function, arguments)


def _pointer(emit: Emitter, address: Value, offset: Value | int = 0, times: int = 1) -> Value:
    return emit.at(emit.builder.inttoptr(address, I8.as_pointer()), offset, times)


def _load_tile(emit: Emitter, tile: int, pointer: Value, stride: Value, hint: str = "") -> None:
    _call(emit, f"x86.tileloadd{hint}64", _VOID, I8(tile), pointer, stride)


def _select(emit: Emitter, left: Value, right: Value, element: Any, lanes: Iterable[int]) -> Value:
    """Those elements of two vectors, which are numbered as one."""
    kind = ir.VectorType(element, 8 * TILE_ROW_BYTES // element.width)
    indices = [I32(lane) for lane in lanes]
    order = ir.Constant(ir.VectorType(I32, len(indices)), indices)
    halves = (emit.builder.bitcast(half, kind) for half in (left, right))
    return emit.builder.bitcast(emit.builder.shuffle_vector(*halves, order), emit.vector)


@primitive(types.void)
def configure_tiles(emit: Emitter) -> None:
    """Each thread does this for itself. It zeroes the tiles."""
    widths = TILE_ROW_BYTES.to_bytes(2, "little") * 8
    content = b"\1".ljust(16, b"\0") + widths.ljust(32, b"\0") + bytes([TILE_ROWS] * 8 + [0] * 8)
    constant = cgutils.make_bytearray(content)
    shapes = cgutils.global_constant(emit.builder, "tile_shapes", constant)
    _call(emit, "x86.ldtilecfg", _VOID, emit.builder.bitcast(shapes, I8.as_pointer()))


@primitive(types.void)
def release_tiles(emit: Emitter) -> None:
    """Until then, Linux saves their 8 KiB whenever it switches threads."""
    _call(emit, "x86.tilerelease", _VOID)


def _take_tile(emit: Emitter, tile: int, pointer: Value, stride: Value) -> None:
    _call(emit, "x86.tilestored64", _VOID, I8(tile), pointer, stride)
    _call(emit, "x86.tilezero", _VOID, I8(tile))


@primitive(types.void, types.boolean, types.boolean, _INT, _INT)
def add_block_products(
    emit: Emitter, is_int8: Value, is_tall: Value, left: Value, right: Value
) -> None:
    """One tile at `left`, or two if tall, times two at `right`. Sum `2 * i + j` gains i times j."""
    stride = I64(TILE_ROW_BYTES)

    def add_row(i: int, instruction: str) -> None:
        # With this hint the activations pass through L1 without pushing the weights out.
        _load_tile(emit, 4 + i, _pointer(emit, left, i, TILE_BYTES), stride, "t1")
        for j in range(2):
            if i == 0:
                _load_tile(emit, 6 + j, _pointer(emit, right, j, TILE_BYTES), stride)
            _call(emit, instruction, _VOID, I8(2 * i + j), I8(4 + i), I8(6 + j))

    with emit.builder.if_else(is_int8) as branches:
        for branch, instruction in zip(branches, ("x86.tdpbssd", "x86.tdpbf16ps"), strict=True):
            with branch:
                add_row(0, instruction)
                with emit.builder.if_then(is_tall):
                    add_row(1, instruction)


@primitive(types.void, types.boolean, _INT)
def take_block_sums(emit: Emitter, is_tall: Value, target: Value) -> None:
    """Store those sums as rows of 32, and zero them."""
    for i in range(2):
        with emit.builder.if_then(is_tall) if i else nullcontext():
            for j in range(2):
                place = _pointer(emit, target, 2 * i * TILE_BYTES + j * TILE_ROW_BYTES)
                _take_tile(emit, 2 * i + j, place, I64(2 * TILE_ROW_BYTES))


def _wanted_tiles(emit: Emitter, num_columns: Value) -> Iterator[int]:
    """Of four side by side. What the caller emits for one runs only if it has any such column."""
    for tile in range(4):
        with emit.builder.if_then(emit.builder.icmp_signed(">", num_columns, I64(16 * tile))):
            yield tile


@primitive(types.void, _INT, _INT, _INT, _INT, _INT)
def add_strip_products(emit: Emitter, num_columns: Value, *operands: Value) -> None:
    """One bf16 tile times up to four that lie side by side. Operands are address, then stride."""
    left, left_stride, right, right_stride = operands
    _load_tile(emit, 4, _pointer(emit, left), left_stride)
    for j in _wanted_tiles(emit, num_columns):
        _load_tile(emit, 5 + j % 3, _pointer(emit, right, j, TILE_ROW_BYTES), right_stride, "t1")
        _call(emit, "x86.tdpbf16ps", _VOID, I8(j), I8(4), I8(5 + j % 3))


@primitive(types.void, _INT, _INT, _INT)
def take_strip_sums(emit: Emitter, num_columns: Value, target: Value, stride: Value) -> None:
    """Store those sums side by side, in rows `stride` bytes apart, and zero them."""
    for tile in _wanted_tiles(emit, num_columns):
        _take_tile(emit, tile, _pointer(emit, target, tile, TILE_ROW_BYTES), stride)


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
    rounded = _call(emit, "x86.avx512bf16.cvtne2ps2bf16.512", kind, second, first)
    return emit.builder.bitcast(rounded, emit.vector)


def _interleave(half: int) -> Any:
    def interleave(emit: Emitter, even: Value, odd: Value) -> Value:
        return _select(emit, even, odd, I16, (16 * half + i // 2 + i % 2 * 32 for i in range(32)))

    return primitive(VECTOR, VECTOR, VECTOR)(interleave)


# Pairs of 16-bit values, one from each vector's first (or second) half.
pair_first_halves, pair_second_halves = _interleave(0), _interleave(1)


def _byte_plane(byte: int, flip: int) -> Any:
    def plane(emit: Emitter, *vectors: Value) -> Value:
        # The first selection takes both planes, so that LLVM shares it between them.
        both = [4 * (i % 32) + i // 32 for i in range(64)]
        front, back = (_select(emit, *vectors[i : i + 2], I8, both) for i in (0, 2))
        bits = _select(emit, front, back, I64, (4 * byte + i % 4 + i // 4 * 8 for i in range(8)))
        mask = emit.constant(flip * 0x01010101, I32)
        flipped = emit.builder.xor(emit.builder.bitcast(bits, mask.type), mask)
        return emit.builder.bitcast(flipped, emit.vector)

    return primitive(VECTOR, *[VECTOR] * 4)(plane)


# One byte of each of four vectors' 32-bit lanes: the lowest less 128, or the one above it.
low_bytes, high_bytes = _byte_plane(0, 0x80), _byte_plane(1, 0)


@primitive(VECTOR, VECTOR)
def hadamard(emit: Emitter, vector: Value) -> Value:
    """The lanes times Sylvester's matrix of order 16."""
    for bit in (1, 2, 4, 8):
        signs = ir.Constant(emit.vector, [-1.0 if lane & bit else 1.0 for lane in range(16)])
        partners = _select(emit, vector, vector, I32, (lane ^ bit for lane in range(16)))
        vector = emit.fma(vector, signs, partners)
    return vector


@primitive(VECTOR, VECTOR, VECTOR)
def larger_magnitude(emit: Emitter, left: Value, right: Value) -> Value:
    unsigned_maximum = I32(0b1011)
    rest = (unsigned_maximum, left, _ALL_LANES, _CURRENT_ROUNDING)
    return _call(emit, "x86.avx512.mask.range.ps.512", emit.vector, left, right, *rest)


@primitive(VECTOR, VECTOR)
def rough_exp2(emit: Emitter, x: Value) -> Value:
    """`x` must be finite. Below -126 the result is subnormal, which is slow."""
    rest, above_floor = (x, _ALL_LANES, _CURRENT_ROUNDING), I32(0b1001)
    fraction = _call(emit, "x86.avx512.mask.reduce.ps.512", emit.vector, x, above_floor, *rest)
    series = emit.constant(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = emit.fma(series, fraction, emit.constant(coefficient))
    return _call(emit, "x86.avx512.mask.scalef.ps.512", emit.vector, series, x, *rest)


@primitive(VECTOR, VECTOR)
def rough_reciprocal(emit: Emitter, x: Value) -> Value:
    """To 14 bits."""
    return _call(emit, "x86.avx512.rcp14.ps.512", emit.vector, x, x, _ALL_LANES)


@primitive(VECTOR, VECTOR, _INT, VECTOR)
def first_lanes(emit: Emitter, vector: Value, count: Value, others: Value) -> Value:
    """`count` lanes of `vector`, and then those of `others`. Any count is allowed."""
    builder, kind = emit.builder, emit.constant(0, I32).type
    counts = builder.bitcast(
        emit.splat(builder.bitcast(builder.trunc(count, I32), ir.FloatType())), kind
    )
    is_kept = builder.icmp_signed("<", ir.Constant(kind, list(range(16))), counts)
    return builder.select(is_kept, vector, others)
