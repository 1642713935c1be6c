"""A few words over llvmlite's builder, for writing register tiles in generic LLVM vectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

Value = Any  # an llvmlite value

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


class Emitter:
    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes
        self.vector = ir.VectorType(F32, lanes)

    def constant(self, value: float, element: Any = F32) -> Value:
        return ir.Constant(ir.VectorType(element, self.lanes), [element(value)] * self.lanes)

    def at(self, pointer: Value, index: Value | int, times: Value | int = 1) -> Value:
        """`pointer + index * times`, in elements."""
        factors = [I64(value) if isinstance(value, int) else value for value in (index, times)]
        return self.builder.gep(pointer, [self.builder.mul(*factors)])

    def load(self, pointer: Value, element: Any = F32) -> Value:
        kind = ir.VectorType(element, self.lanes)
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def load_bf16(self, pointer: Value) -> list[Value]:
        return self.split_bf16(self.load(pointer, I32))

    def split_bf16(self, bits: Value) -> list[Value]:
        """Two vectors, from the low and the high halves of 32-bit lanes."""
        pairs = self.builder.bitcast(bits, self.constant(0, I32).type)
        low = self.builder.shl(pairs, self.constant(16, I32))
        high = self.builder.and_(pairs, self.constant(-(1 << 16), I32))
        return [self.builder.bitcast(half, self.vector) for half in (low, high)]

    def store(self, pointer: Value, vector: Value) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def splat(self, scalar: Value) -> Value:
        undefined = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        first = self.builder.insert_element(undefined, scalar, I32(0))
        return self.builder.shuffle_vector(first, first, self.constant(0, I32))

    def call(self, intrinsic: str, result: Any, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{intrinsic}")
        return self.builder.call(function, arguments)

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        return self.call(f"fmuladd.v{self.lanes}f32", self.vector, left, right, addend)

    def dot_bf16(self, left: Value, right: Value, addend: Value) -> Value:
        """In each lane, `addend` plus the products of its two bf16 values."""
        pairs = (self.builder.bitcast(side, self.constant(0, I32).type) for side in (left, right))
        return self.call("x86.avx512bf16.dpbf16ps.512", self.vector, addend, *pairs)

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Into that level of cache. Never faults, so the address may lie past an array's end."""
        address = self.builder.bitcast(pointer, I8.as_pointer())
        self.call("prefetch.p0", ir.VoidType(), address, I32(0), I32(4 - level), I32(1))

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        """Runs at least once. LLVM must not unroll it: that costs compile time and registers."""
        builder = self.builder
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following = builder.add(index, I64(1))
        index.add_incoming(following, builder.block)
        after = builder.append_basic_block()
        branch = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
        module = builder.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        identity = module.add_metadata([f"{builder.function.name}.{body.name}"])
        identity.operands = (identity, hint)  # LLVM knows a loop's node by its self-reference
        branch.set_metadata("llvm.loop", identity)
        builder.position_at_end(after)


class Sums:
    """A tile of sums in registers. Each is one chain of fused multiply-adds, in the order given.

    Every fp32 product in the model goes through here, which is why a result does not depend on the
    tile that computed it.
    """

    def __init__(
        self,
        emit: Emitter,
        num_rows: int,
        num_vectors: int,
        start: Callable[[int, int], Value] | None = None,
    ) -> None:
        """`start(row, i)` gives a sum's first value, which is otherwise zero."""
        self._emit = emit
        self._slots = [
            [
                cgutils.alloca_once_value(
                    emit.builder, start(row, i) if start else emit.constant(0)
                )
                for i in range(num_vectors)
            ]
            for row in range(num_rows)
        ]

    def add_products(
        self, scalars: Value, stride: Value, vectors: Sequence[Value], *, is_paired: bool = False
    ) -> None:
        """`sums[row][i] += scalars[row * stride] * vectors[i]`, in bf16 if paired."""
        emit, builder = self._emit, self._emit.builder
        multiply_add = emit.dot_bf16 if is_paired else emit.fma
        for row, slots in enumerate(self._slots):
            scalar = emit.splat(builder.load(emit.at(scalars, row, stride)))
            for slot, vector in zip(slots, vectors, strict=True):
                builder.store(multiply_add(scalar, vector, builder.load(slot)), slot)

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        for row, slots in enumerate(self._slots):
            for index, slot in enumerate(slots):
                yield row, index, self._emit.builder.load(slot)


def call_one_of(
    builder: Any,
    name: str,
    key: Value,
    bodies: Mapping[int, Callable[..., None]],
    arguments: Sequence[Value],
) -> None:
    """Emit each `body(builder, *arguments)` as a function of its own, and call the key's."""
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    after = builder.append_basic_block()
    switch = builder.switch(key, after)
    for case, body in bodies.items():
        function = ir.Function(builder.module, kind, f"{name}_{case}")
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        body(inner, *function.args)
        inner.ret_void()
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(I64(case), builder.block)
        builder.call(function, arguments)
        builder.branch(after)
    builder.position_at_end(after)
