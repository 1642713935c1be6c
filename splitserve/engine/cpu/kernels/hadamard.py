"""Activations times a Hadamard matrix, which spreads their outliers before they are rounded.

Weights are multiplied by its inverse when they are packed, so a product stays as it was.
"""

from llvmlite import ir

from splitserve.engine.cpu.kernels.emitter import I32, Emitter, Value
from splitserve.engine.cpu.kernels.primitives import VECTOR, Vector, inlined, primitive


@primitive(VECTOR, VECTOR)
def _of_lanes(emit: Emitter, vector: Value) -> Value:
    for bit in (1, 2, 4, 8):
        signs = ir.Constant(emit.vector, [-1.0 if lane & bit else 1.0 for lane in range(16)])
        order = ir.Constant(ir.VectorType(I32, 16), [I32(lane ^ bit) for lane in range(16)])
        vector = emit.fma(vector, signs, emit.builder.shuffle_vector(vector, vector, order))
    return vector


@inlined
def hadamard(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """64 values times Sylvester's matrix of that order."""
    a, b, c, d = _of_lanes(a + b), _of_lanes(a - b), _of_lanes(c + d), _of_lanes(c - d)
    return a + c, b + d, a - c, b - d
