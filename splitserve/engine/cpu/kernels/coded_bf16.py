"""bf16 weights in 12 bits with nothing lost, since a lone stream waits for its weights' bytes.

A weight's high byte, its sign and most of its exponent, is nearly always one of 16, and is stored
as a 4-bit code. The few that have no code are listed apart as corrections, and are put right in the
register, so every sum is that of the plain weights.

A panel starts with the high byte of each code, and the address of its corrections. Then each pair
of inputs has a vector of low bytes, and half a vector of codes.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from splitserve.engine.cpu.kernels.emitter import I8, I32, I64, Emitter, Sums, Value
from splitserve.engine.cpu.kernels.primitives import FLOATS, primitive
from splitserve.engine.cpu.records import CODED_HEADER_BYTES, NUM_CODES
from splitserve.engine.cpu.target import LANES, PANEL_COLUMNS

_VECTOR_BYTES = 4 * LANES
TURN_BYTES = 3 * _VECTOR_BYTES // 2
_BYTES = ir.VectorType(I8, _VECTOR_BYTES)
_LOOK_UP = {8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[LANES]


def _shuffled(emit: Emitter, first: Value, second: Value, lanes: list[int]) -> Value:
    order = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(lane) for lane in lanes])
    return emit.builder.shuffle_vector(first, second, order)


class _Panel:
    def __init__(self, emit: Emitter, start: Value) -> None:
        self._emit, builder = emit, emit.builder
        self._bytes = Emitter(builder, _VECTOR_BYTES)
        table = Emitter(builder, NUM_CODES).load(start, I8)
        self._table = _shuffled(emit, table, table, [i % NUM_CODES for i in range(_VECTOR_BYTES)])
        pointer = builder.bitcast(emit.at(start, NUM_CODES), I64.as_pointer().as_pointer())
        corrections = builder.load(pointer)
        emit.prefetch(emit.at(corrections, 16))
        self._correction = cgutils.alloca_once_value(builder, corrections)
        self._turns = emit.at(start, CODED_HEADER_BYTES * PANEL_COLUMNS)

    def pair(self, turn: Value) -> list[Value]:
        """The bf16 weights of the turn's two inputs, a vector for each."""
        emit, builder = self._emit, self._emit.builder
        first = emit.at(self._turns, turn, TURN_BYTES)
        half = Emitter(builder, LANES // 2).load(emit.at(first, _VECTOR_BYTES), I32)
        both = _shuffled(emit, half, half, [*range(LANES // 2)] * 2)
        shifts = ir.Constant(both.type, [0] * (LANES // 2) + [4] * (LANES // 2))
        codes = builder.and_(builder.lshr(both, shifts), emit.constant(0x0F0F0F0F, I32))
        high = emit.call(_LOOK_UP, _BYTES, self._table, builder.bitcast(codes, _BYTES))
        low, high = self._bytes.load(first, I8), self._corrected(high, turn)
        # An instruction interleaves the first or the last 8 of every 16 bytes.
        lanes = [i // 16 * 16 + i % 16 // 2 + i % 2 * _VECTOR_BYTES for i in range(_VECTOR_BYTES)]
        return [_shuffled(emit, low, high, [lane + skip for lane in lanes]) for skip in (0, 8)]

    def _corrected(self, high: Value, pair: Value) -> Value:
        """A correction is its pair's index, then a byte each for its lane and its value."""
        emit, builder = self._emit, self._emit.builder
        result = cgutils.alloca_once_value(builder, high)
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        pointer = builder.load(self._correction)
        is_due = builder.icmp_signed("==", builder.load(pointer), pair)
        builder.cbranch(is_due, body, after).set_weights([1, 100])
        builder.position_at_end(body)
        details = builder.bitcast(emit.at(pointer, 1), I8.as_pointer())
        lane, value = (self._bytes.splat(builder.load(emit.at(details, i))) for i in range(2))
        is_lane = builder.icmp_signed("==", ir.Constant(_BYTES, list(range(_VECTOR_BYTES))), lane)
        builder.store(builder.select(is_lane, value, builder.load(result)), result)
        builder.store(emit.at(pointer, 2), self._correction)
        builder.branch(test)
        builder.position_at_end(after)
        return builder.load(result)


def add_coded_products(
    emit: Emitter,
    sums: Sums,
    source: Value,
    source_stride: Value,
    depth: Value,
    starts: list[Value],
    prefetch: Callable[[Value], None],
) -> None:
    """`starts` are the tile's panels. `prefetch` is called with each turn's index."""
    panels = [_Panel(emit, start) for start in starts]
    with emit.loop(emit.builder.udiv(depth, I64(2))) as turn:
        prefetch(turn)
        # Every branch comes before the products, or LLVM would hold their operands across it.
        pairs = [panel.pair(turn) for panel in panels]
        for step in range(2):
            vectors = [vector for pair in pairs for vector in emit.split_bf16(pair[step])]
            sums.add_products(emit.at(emit.at(source, turn, 2), step), source_stride, vectors)


@primitive(types.void, types.int64, types.int64, FLOATS)
def widen_panel(emit: Emitter, address: Value, depth: Value, target: Value) -> None:
    """Write the panel at `address` as an fp32 one."""
    emit = Emitter(emit.builder, LANES)
    panel = _Panel(emit, emit.builder.inttoptr(address, I8.as_pointer()))
    with emit.loop(emit.builder.udiv(depth, I64(2))) as turn:
        vectors = [vector for line in panel.pair(turn) for vector in emit.split_bf16(line)]
        for index, vector in enumerate(vectors):
            emit.store(emit.at(emit.at(target, turn, 2 * PANEL_COLUMNS), index * LANES), vector)
