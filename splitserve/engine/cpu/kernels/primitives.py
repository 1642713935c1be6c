"""What the kernels' Python is written in: raw pointers, vectors of 16 floats, and counters.

Nothing here checks bounds. `CpuRunner` checks whatever becomes an address.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, typeof, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from splitserve.engine.cpu.kernels.emitter import I8, I16, I32, I64, Emitter, Value

Pointer = Any
Vector = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The same on every CPU, because it fixes the order in which a row is summed.
VECTOR_LANES = 16
FLOATS, INTS = types.CPointer(types.float32), types.CPointer(types.int64)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("splitserve_vector")
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, Emitter(None, VECTOR_LANES).vector)
)


def kernel(function: _Function, **more: bool) -> _Function:
    """Compile a function that only other kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher: Any = njit(error_model="numpy", **options, **more)(function)
    # Else numba compiles it again for each constant that is passed, or that a variable starts as.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template(
        tuple(map(types.unliteral, given)), named
    )
    return cast(_Function, dispatcher)


def inlined(function: _Function) -> _Function:
    """A kernel that is called from an inner loop."""
    return kernel(function, forceinline=True)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `body(emit, *values)`, which writes LLVM code, callable from kernels."""

    def define(body: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            arguments = [
                context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(
                    cgutils.unpack_tuple(builder, values[0]),
                    signature.args[0],
                    parameters,
                    strict=True,
                )
            ]
            value = body(Emitter(builder, VECTOR_LANES), *arguments)
            return context.get_dummy_value() if result is types.void else value

        def typed(context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        typed.__name__ = body.__name__
        return intrinsic(typed)

    return define


def _operator(function: Any, result: Any, left: Any, right: Any, body: Any) -> None:
    type_callable(function)(lambda _: lambda a, b: result if (a, b) == (left, right) else None)
    lower_builtin(function, left, right)(lambda _, builder, __, values: body(builder, *values))


for _function, _body in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    _operator(_function, VECTOR, VECTOR, VECTOR, _body)
for _kind in (FLOATS, INTS):
    _operator(operator.add, _kind, _kind, types.int64, lambda b, p, offset: b.gep(p, [offset]))


@primitive(FLOATS, types.int64)
def floats(emit: Emitter, address: Value) -> Value:
    return emit.builder.inttoptr(address, ir.FloatType().as_pointer())


@primitive(INTS, types.int64)
def ints(emit: Emitter, address: Value) -> Value:
    return emit.builder.inttoptr(address, I64.as_pointer())


load = primitive(VECTOR, FLOATS)(Emitter.load)
store = primitive(types.void, FLOATS, VECTOR)(Emitter.store)
splat = primitive(VECTOR, types.float32)(Emitter.splat)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(Emitter.fma)


@primitive(types.void, types.int64)
def prefetch(emit: Emitter, address: Value) -> None:
    emit.prefetch(emit.builder.inttoptr(address, I64.as_pointer()), level=2)


@primitive(types.void, types.int64, types.uint8)
def store_byte(emit: Emitter, address: Value, byte: Value) -> None:
    emit.builder.store(byte, emit.builder.inttoptr(address, I8.as_pointer()))


def _rounded_to_bf16(emit: Emitter, vector: Value) -> Value:
    """To the nearest, and ties to even."""
    builder, sixteen = emit.builder, emit.constant(16, I32)
    bits = builder.bitcast(vector, sixteen.type)
    is_odd = builder.and_(builder.lshr(bits, sixteen), emit.constant(1, I32))
    bits = builder.add(bits, builder.add(is_odd, emit.constant(0x7FFF, I32)))
    return builder.trunc(builder.lshr(bits, sixteen), emit.constant(0, I16).type)


@primitive(types.void, types.int64, types.int64, types.float32)
def store_bf16(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    rounded = emit.builder.extract_element(_rounded_to_bf16(emit, emit.splat(value)), I32(0))
    emit.builder.store(rounded, emit.at(emit.builder.inttoptr(address, I16.as_pointer()), index))


@primitive(types.void, types.int64, types.int64, VECTOR)
def store_bf16_lanes(emit: Emitter, address: Value, stride: Value, vector: Value) -> None:
    builder, rounded = emit.builder, _rounded_to_bf16(emit, vector)
    first = builder.inttoptr(address, I16.as_pointer())
    with builder.if_else(builder.icmp_signed("==", stride, I64(1))) as (together, apart):
        with together:
            emit.store(first, rounded)
        with apart:
            for lane in range(VECTOR_LANES):
                builder.store(
                    builder.extract_element(rounded, I32(lane)), emit.at(first, lane, stride)
                )


@primitive(types.void, FLOATS, types.int64, VECTOR, types.int64)
def scatter(emit: Emitter, target: Value, stride: Value, vector: Value, count: Value) -> None:
    """The first `count` lanes, of which there is at least one."""
    lanes = cgutils.alloca_once_value(emit.builder, vector)
    first = emit.builder.bitcast(lanes, target.type)
    with emit.loop(count) as lane:
        emit.builder.store(emit.builder.load(emit.at(first, lane)), emit.at(target, lane, stride))


def _larger(emit: Emitter, left: Value, right: Value) -> Value:
    return emit.builder.select(emit.builder.fcmp_ordered(">", left, right), left, right)


def _across(emit: Emitter, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes in a fixed tree, leaving the result in every lane."""
    for distance in (8, 4, 2, 1):
        lanes = ir.Constant(ir.VectorType(I32, 16), [I32(lane ^ distance) for lane in range(16)])
        vector = combine(vector, emit.builder.shuffle_vector(vector, vector, lanes))
    return vector


larger = primitive(VECTOR, VECTOR, VECTOR)(_larger)


@primitive(VECTOR, VECTOR)
def largest_lane(emit: Emitter, vector: Value) -> Value:
    return _across(emit, vector, lambda left, right: _larger(emit, left, right))


@primitive(types.float32, VECTOR)
def first_lane(emit: Emitter, vector: Value) -> Value:
    return emit.builder.extract_element(vector, I32(0))


@primitive(types.float32, VECTOR)
def sum_of_lanes(emit: Emitter, vector: Value) -> Value:
    return emit.builder.extract_element(_across(emit, vector, emit.builder.fadd), I32(0))


@primitive(VECTOR, VECTOR)
def exp(emit: Emitter, x: Value) -> Value:
    """Exactly 0 below -80, which keeps slow subnormals out of the sums; saturates above 80."""
    builder, constant = emit.builder, emit.constant
    x = builder.select(builder.fcmp_ordered(">", x, constant(80)), constant(80), x)
    # Adding this rounds x / ln 2 to a whole number n, and leaves 2**n's exponent in the low bits.
    rounder = constant(1.5 * 2**23 + 127)
    shifted = emit.fma(x, constant(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    ln2_head = 355 / 512  # few bits, so that its product with n is exact
    rest = emit.fma(n, constant(ln2_head - math.log(2)), emit.fma(n, constant(-ln2_head), x))
    series = constant(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = emit.fma(series, rest, constant(1 / math.factorial(power)))
    bits = builder.shl(builder.bitcast(shifted, constant(0, I32).type), constant(23, I32))
    value = builder.fmul(series, builder.bitcast(bits, emit.vector))
    return builder.select(builder.fcmp_ordered("<", x, constant(-80)), constant(0), value)


@primitive(types.int64, INTS, types.int64)
def fetch_and_add(emit: Emitter, counter: Value, amount: Value) -> Value:
    return emit.builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(types.int64, INTS)
def read_counter(emit: Emitter, counter: Value) -> Value:
    return emit.builder.load_atomic(counter, "acquire", 8)


yield_core = types.ExternalFunction("sched_yield", types.int32())


def reader(record: Any) -> Any:
    """`read(address, index)` for an array of named tuples whose fields take 8 bytes each."""
    kind = typeof(record(*(field(0) for field in record.__annotations__.values())))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        first = builder.inttoptr(values[0], context.get_value_type(kind).as_pointer())
        return builder.load(builder.gep(first, [values[1]]), align=1)

    return intrinsic(lambda context, address, index: (kind(types.int64, types.int64), generate))
