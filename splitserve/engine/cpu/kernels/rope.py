"""RoPE, and writing keys and values into their blocks."""

from splitserve.engine.cpu.kernels.avx512 import to_bf16
from splitserve.engine.cpu.kernels.primitives import (
    VECTOR_LANES,
    Pointer,
    floats,
    inlined,
    ints,
    kernel,
    load,
    scatter,
    store,
    store_bf16,
    store_bf16_lanes,
)
from splitserve.engine.cpu.records import Batch, KvForm, Model, Op, Span
from splitserve.engine.cpu.target import HAS_BF16_DOT


@inlined
def rotate(head: Pointer, rotation: Pointer, half: int, target: Pointer) -> None:
    for i in range(0, half - VECTOR_LANES + 1, VECTOR_LANES):
        firsts, seconds = load(head + i), load(head + (half + i))
        cosines, sines = load(rotation + i), load(rotation + (half + i))
        store(target + i, firsts * cosines - seconds * sines)
        store(target + (half + i), seconds * cosines + firsts * sines)
    for i in range(half - half % VECTOR_LANES, half):
        first, second, cos, sin = head[i], head[half + i], rotation[i], rotation[half + i]
        target[i] = first * cos - second * sin
        target[half + i] = second * cos + first * sin


@kernel
def _store_head(op: Op, model: Model, head: Pointer, first: int, stride: int) -> None:
    if model.kv_item_bytes == 2:
        whole = model.head_size - model.head_size % VECTOR_LANES
        for i in range(0, whole, VECTOR_LANES):
            store_bf16_lanes(op.kv + 2 * (first + i * stride), stride, load(head + i))
        for i in range(whole, model.head_size):
            store_bf16(op.kv, first + i * stride, head[i])
    else:
        for i in range(model.head_size):
            floats(op.kv)[first + i * stride] = head[i]


@inlined
def _store_pairs(model: Model, key: Pointer, target: Pointer) -> None:
    for i in range(0, model.head_size, 2 * VECTOR_LANES):
        pairs = to_bf16(load(key + i), load(key + (i + VECTOR_LANES)))
        count = min(VECTOR_LANES, (model.head_size - i) >> 1)
        scatter(target + (i >> 1) * model.block_size, model.block_size, pairs, count)


@kernel
def rotate_and_store(op: Op, model: Model, batch: Batch, span: Span, head: int) -> None:
    """`weights`, if any, are the keys and values to store for a BOS token."""
    size, block_size = model.head_size, model.block_size
    for token in range(span.num_rows):
        row, position = span.row + token, span.position + token
        source = floats(op.source) + (row * op.source_stride + head * size)
        if position == 0 and span.starts_with_bos and op.weights:
            source = floats(op.weights) + (head * size - model.key_column)
        block, slot = ints(batch.tables)[span.table + position // block_size], position % block_size
        keys = block * model.block_stride + head * 2 * size * block_size
        key = source + model.key_column
        rotate(key, floats(batch.rotations) + row * size, size // 2, key)
        if HAS_BF16_DOT and model.kv_form == KvForm.BF16_PAIRS:
            _store_pairs(model, key, floats(op.kv + 2 * keys) + slot)
        else:
            _store_head(op, model, key, keys + slot, block_size)
        _store_head(op, model, source + model.value_column, keys + size * (block_size + slot), 1)
