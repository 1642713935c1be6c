"""The steps between the matrix products. Rows are padded with zeros, so there are no tails."""

import math

from splitserve.engine.cpu.kernels.primitives import (
    VECTOR_LANES,
    exp,
    floats,
    fma,
    kernel,
    load,
    splat,
    store,
    sum_of_lanes,
)
from splitserve.engine.cpu.records import Model, Op


@kernel
def add_and_norm(op: Op, model: Model, first_row: int, end_row: int) -> None:
    """Add `source` to the residual stream, and put the stream's RMS norm in `target`."""
    for row in range(first_row, end_row):
        update = floats(op.source) + row * op.source_stride
        residual = floats(model.residual) + row * op.source_stride
        target = floats(op.target) + row * op.target_stride
        squares = splat(0)
        for i in range(0, op.width, VECTOR_LANES):
            value = load(residual + i) + load(update + i)
            store(residual + i, value)
            squares = fma(value, value, squares)
        scale = splat(1 / math.sqrt(sum_of_lanes(squares) / model.width + model.norm_epsilon))
        for i in range(0, op.width, VECTOR_LANES):
            store(target + i, load(residual + i) * scale * load(floats(op.weights) + i))


@kernel
def swiglu(op: Op, first_row: int, end_row: int) -> None:
    """A row of `source` is the gate, then the values that it gates."""
    for row in range(first_row, end_row):
        source = floats(op.source) + row * op.source_stride
        target = floats(op.target) + row * op.target_stride
        for i in range(0, op.width, VECTOR_LANES):
            gate = load(source + i)
            silu = gate / (splat(1) + exp(splat(0) - gate))
            store(target + i, silu * load(source + (op.width + i)))
