"""AMX's instructions, as kernel primitives.

There are eight tile registers, each of 16 rows of 64 bytes. Here 0 to 3 hold sums, and the others
operands. In a right operand, each 32-bit lane holds neighbouring inputs of one column. A sum
depends only on its own row and column, so unused ones may hold anything.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from splitserve.engine.cpu.kernels.emitter import I8, I64, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import primitive
from splitserve.engine.cpu.records import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS

_INT, _VOID = types.int64, ir.VoidType()
_INT8, _BF16 = "x86.tdpbssd", "x86.tdpbf16ps"


def _pointer(emit: Emitter, address: Value, offset: Value | int = 0, times: int = 1) -> Value:
    return emit.at(emit.builder.inttoptr(address, I8.as_pointer()), offset, times)


def _load_tile(emit: Emitter, tile: int, pointer: Value, stride: Value, hint: str = "") -> None:
    emit.call(f"x86.tileloadd{hint}64", _VOID, I8(tile), pointer, stride)


@primitive(types.void)
def configure_tiles(emit: Emitter) -> None:
    """Each thread does this for itself. It zeroes the tiles."""
    widths = TILE_ROW_BYTES.to_bytes(2, "little") * 8
    content = b"\1".ljust(16, b"\0") + widths.ljust(32, b"\0") + bytes([TILE_ROWS] * 8 + [0] * 8)
    constant = cgutils.make_bytearray(content)
    shapes = cgutils.global_constant(emit.builder, "tile_shapes", constant)
    emit.call("x86.ldtilecfg", _VOID, emit.builder.bitcast(shapes, I8.as_pointer()))


@primitive(types.void)
def release_tiles(emit: Emitter) -> None:
    """Until then, Linux saves their 8 KiB whenever it switches threads."""
    emit.call("x86.tilerelease", _VOID)


def _take_tile(emit: Emitter, tile: int, pointer: Value, stride: Value) -> None:
    emit.call("x86.tilestored64", _VOID, I8(tile), pointer, stride)
    emit.call("x86.tilezero", _VOID, I8(tile))


@primitive(types.void, types.boolean, types.boolean, _INT, _INT, _INT, _INT)
def add_block_products(emit: Emitter, is_int8: Value, is_tall: Value, *operands: Value) -> None:
    """One tile at `left`, or two if tall, times two at `right`. Sum `2 * i + j` gains i times j."""
    left, right, right_stride, right_gap = operands
    stride = I64(TILE_ROW_BYTES)

    def add(instruction: str, height: int) -> None:
        # What is not needed again soon gets a hint, so that the rest stays in L1.
        left_hint = "t1" if height == 2 else ""
        right_hint = "t1" if height == 1 and instruction == _INT8 else ""
        for i, j in product(range(height), range(2)):
            if j == 0:
                _load_tile(emit, 4 + i, _pointer(emit, left, i, TILE_BYTES), stride, left_hint)
            if i == 0:
                _load_tile(
                    emit, 6 + j, _pointer(emit, right, right_gap, j), right_stride, right_hint
                )
            emit.call(instruction, _VOID, I8(2 * i + j), I8(4 + i), I8(6 + j))

    with emit.builder.if_else(is_int8) as by_type:
        for of_type, instruction in zip(by_type, (_INT8, _BF16), strict=True):
            with of_type, emit.builder.if_else(is_tall) as by_height:
                for of_height, height in zip(by_height, (2, 1), strict=True):
                    with of_height:
                        add(instruction, height)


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
        emit.call(_BF16, _VOID, I8(j), I8(4), I8(5 + j % 3))


@primitive(types.void, _INT, _INT, _INT)
def take_strip_sums(emit: Emitter, num_columns: Value, target: Value, stride: Value) -> None:
    """Store those sums side by side, in rows `stride` bytes apart, and zero them."""
    for tile in _wanted_tiles(emit, num_columns):
        _take_tile(emit, tile, _pointer(emit, target, tile, TILE_ROW_BYTES), stride)
