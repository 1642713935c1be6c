"""RoPE, writing the KV, and causal attention in tiles. Prefill and decode run the same code."""

import math
from typing import Any

import numpy as np

from splitserve.engine.cpu.kernels.attention_tiles import mix_tile, score_tile
from splitserve.engine.cpu.kernels.primitives import (
    VECTOR_LANES,
    Pointer,
    exp,
    floats,
    inlined,
    ints,
    kernel,
    larger,
    largest_lane,
    load,
    splat,
    store,
    store_bf16,
    store_bf16_lanes,
    sum_of_lanes,
)
from splitserve.engine.cpu.records import Batch, Model, Op, Span
from splitserve.engine.cpu.target import ATTENTION_ROWS, ATTENTION_VECTORS, LANES

# A thread's scratch, in rows of `Batch.scratch_stride` floats.
_QUERIES, _SCORES, _MIXED = (part * ATTENTION_ROWS for part in range(3))
_PIECE_OFFSETS, _PIECE_POSITIONS, _BLOCK_OFFSETS = (3 * ATTENTION_ROWS + 2 * i for i in range(3))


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
        _store_head(op, model, key, keys + slot, block_size)
        _store_head(op, model, source + model.value_column, keys + size * (block_size + slot), 1)


@kernel
def _softmax_numerators(scores: Pointer, length: int, tile_length: int, scale: float) -> Any:
    """Turn scores into unnormalised weights, zero from `length` on, and return their sum."""
    for i in range(length, tile_length + 1, VECTOR_LANES):
        store(scores + i, splat(-np.inf))
    store(scores + tile_length, splat(-np.inf))
    top = load(scores)
    for i in range(VECTOR_LANES, length, VECTOR_LANES):
        top = larger(top, load(scores + i))
    top, total = largest_lane(top), splat(0)
    for i in range(0, tile_length, VECTOR_LANES):
        weights = exp((load(scores + i) - top) * splat(scale))
        store(scores + i, weights)
        total = total + weights
    return sum_of_lanes(total)


@kernel
def attend(op: Op, model: Model, batch: Batch, span: Span, head: int, scratch: int) -> None:
    """One KV head, for all the span's tokens. A tile's rows are (token, query head) pairs."""
    size, block_size, group = model.head_size, model.block_size, model.group_size
    stride = batch.scratch_stride
    queries = floats(scratch) + _QUERIES * stride
    scores = floats(scratch) + _SCORES * stride
    mixed = floats(scratch) + _MIXED * stride
    piece_offsets = ints(scratch + 4 * _PIECE_OFFSETS * stride)
    piece_positions = ints(scratch + 4 * _PIECE_POSITIONS * stride)
    block_offsets = ints(scratch + 4 * _BLOCK_OFFSETS * stride)
    item_bytes = model.kv_item_bytes
    keys = op.kv + item_bytes * head * 2 * size * block_size
    values = keys + item_bytes * size * block_size

    context = span.position + span.num_rows
    num_blocks = (context + block_size - 1) // block_size
    num_pieces = 0
    for block in range(num_blocks):
        block_offsets[block] = ints(batch.tables)[span.table + block] * model.block_stride
        for slot in range(0, min(block_size, context - block * block_size), LANES):
            piece_offsets[num_pieces] = block_offsets[block] + slot
            piece_positions[num_pieces] = block * block_size + slot
            num_pieces += 1
    block_offsets[num_blocks] = block_offsets[num_blocks - 1]
    # Spare pieces fill the last tile. They point at the first values, which prefetches those.
    for spare in range(2 * ATTENTION_VECTORS):
        piece_offsets[num_pieces + spare] = block_offsets[0] + size * block_size
        piece_positions[num_pieces + spare] = context

    for first in range(0, span.num_rows * group, ATTENTION_ROWS):
        num_rows = min(ATTENTION_ROWS, span.num_rows * group - first)
        tile_length = span.position + (first + num_rows - 1) // group + 1
        for i in range(num_rows):
            row = span.row + (first + i) // group
            column = (head * group + (first + i) % group) * size
            query = floats(op.source) + (row * op.source_stride + column)
            rotate(query, floats(batch.rotations) + row * size, size // 2, queries + i * stride)
        piece = 0
        while piece_positions[piece] < tile_length:
            offsets, positions = piece_offsets + piece, piece_positions + piece
            score_tile(
                item_bytes,
                num_rows,
                queries,
                scores,
                stride,
                keys,
                size,
                block_size,
                offsets,
                positions,
            )
            piece += ATTENTION_VECTORS
        for i in range(num_rows):
            length = span.position + (first + i) // group + 1
            for hidden in range(length - op.window if op.window else 0):
                scores[i * stride + hidden] = -np.inf
            queries[i] = _softmax_numerators(
                scores + i * stride, length, tile_length, 1 / math.sqrt(size)
            )
        for column in range(0, size, ATTENTION_VECTORS * LANES):
            mix_tile(
                item_bytes,
                num_rows,
                scores,
                mixed + column,
                stride,
                values + item_bytes * column,
                size,
                block_size,
                block_offsets,
                tile_length,
            )
        for i in range(num_rows):
            row = span.row + (first + i) // group
            column = (head * group + (first + i) % group) * size
            target = floats(op.target) + (row * op.target_stride + column)
            share = np.float32(1) / queries[i]
            for j in range(size):
                target[j] = mixed[i * stride + j] * share
