"""The steps between the matrix products. Rows are padded with zeros, so they have no tails."""

import math

import numpy as np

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


@kernel
def add_bias(op: Op, first_row: int, end_row: int) -> None:
    for row in range(first_row, end_row):
        target = floats(op.target) + row * op.target_stride
        for i in range(0, op.width, VECTOR_LANES):
            store(target + i, load(target + i) + load(floats(op.weights) + i))


@kernel
def norm_heads(op: Op, model: Model, first_row: int, end_row: int) -> None:
    """An RMS norm of each head of queries and keys, in place. `weights` has a row for each kind."""
    size, num_queries = model.head_size, model.num_kv_heads * model.group_size
    for row in range(first_row, end_row):
        for index in range(num_queries + model.num_kv_heads):
            column, weights = index * size, floats(op.weights)
            if index >= num_queries:
                column, weights = model.key_column + (index - num_queries) * size, weights + size
            head = floats(op.target) + (row * op.target_stride + column)
            squares, whole = splat(0), size - size % VECTOR_LANES
            for i in range(0, whole, VECTOR_LANES):
                squares = fma(load(head + i), load(head + i), squares)
            total = sum_of_lanes(squares)
            for i in range(whole, size):
                total += head[i] * head[i]
            scale = np.float32(1 / math.sqrt(total / size + model.norm_epsilon))
            for i in range(size):
                head[i] = head[i] * scale * weights[i]
