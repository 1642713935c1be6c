"""Causal attention in bf16 tiles. Prefill and decode run the same code.

A span first copies its sequence's keys and values out of their blocks, into the pairs that tiles
multiply. Tiles then start at fixed positions, so a result depends on neither the block size nor the
other rows: a token that a row cannot see adds exactly zero to its sums.
"""

import math

import numpy as np

from splitserve.engine.cpu.kernels.amx.tiles import add_strip_products, take_strip_sums
from splitserve.engine.cpu.kernels.avx512 import (
    first_lanes,
    pair_first_halves,
    pair_own_halves,
    pair_second_halves,
    rough_exp2,
    to_bf16,
)
from splitserve.engine.cpu.kernels.primitives import (
    Pointer,
    floats,
    fma,
    inlined,
    ints,
    kernel,
    larger,
    largest_lane,
    load,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)
from splitserve.engine.cpu.kernels.rope import rotate
from splitserve.engine.cpu.records import TILE_ROW_BYTES, TILE_ROWS, Batch, Model, Op, Span

_LOWEST_POWER = -100  # of 2, in a weight: any lower would make slow subnormals


@inlined
def _fetch_piece(model: Model, table: Pointer, num_blocks: int, stored: int, piece: int) -> int:
    """Prefetch a quarter of each of four blocks, which is faster than one whole. Counts up."""
    first, quarter_bytes = piece & -4, model.head_size * model.block_size
    if first < num_blocks:
        for offset in range((piece & 3) * quarter_bytes, ((piece & 3) + 1) * quarter_bytes, 64):
            for block in range(first, first + 4):
                prefetch(
                    stored + 2 * table[min(block, num_blocks - 1)] * model.block_stride + offset
                )
    return piece + 1


@kernel
def _copy_keys(
    model: Model, table: Pointer, context: int, keys: int, copy: int, stride: int
) -> None:
    """To [pairs of a head's values, tokens]. What is read past a block, the next one overwrites."""
    size, block_size = model.head_size, model.block_size
    num_blocks = (context + block_size - 1) // block_size
    for block in range(num_blocks):
        source = keys + 2 * table[block] * model.block_stride
        for slot in range(0, min(block_size, context - block * block_size), 16):
            target = copy + 4 * (block * block_size + slot)
            for pair in range(size // 2):
                offset = 4 * pair * block_size + 2 * slot
                even = load(floats(source + offset))
                if block_size == 16:  # both rows are in that one cache line
                    store(floats(target + pair * stride), pair_own_halves(even))
                else:
                    odd = load(floats(source + offset + 2 * block_size))
                    store(floats(target + pair * stride), pair_first_halves(even, odd))
    for pair in range(size // 2, (size + 31) // 32 * 16):
        for position in range(0, context, 16):
            store(floats(copy + pair * stride) + position, splat(0))


@kernel
def _copy_values(model: Model, table: Pointer, context: int, values: int, copy: int) -> None:
    """To [64 of a head's values, pairs of tokens, 64], with zeros to the end of the last tile."""
    size, block_size = model.head_size, model.block_size
    length = (context + 31) // 32 * 32
    for column in range(0, size, 32):
        target = copy + 2 * (column // 64 * 64 * length + column % 64 * 2)
        block = slot = 0
        even = splat(0)
        for position in range(length):
            found = splat(0)
            if position < context:
                index = table[block] * model.block_stride + slot * size + column
                found = load(floats(values + 2 * index))
                slot += 1
                if slot == block_size:
                    block, slot = block + 1, 0
            if position & 1:
                store(floats(target), pair_first_halves(even, found))
                store(floats(target + TILE_ROW_BYTES), pair_second_halves(even, found))
                target += 4 * TILE_ROW_BYTES
            even = found


@inlined
def _softmax_numerators(
    scores: Pointer, start: int, end: int, length: int, scale: float, weights: Pointer
) -> float:
    """`length` bf16 weights, negligible before `start` and zero from `end`. Returns the sum."""
    for i in range(start // 32 * 32, start):
        scores[i] = -np.inf
    first, last = start // 32 * 32, (end - 1) // 32 * 32
    hidden = splat(-np.inf)
    top = first_lanes(load(scores + last), end - last, hidden)
    other = first_lanes(load(scores + (last + 16)), end - last - 16, hidden)
    for i in range(first, last, 32):
        top, other = larger(top, load(scores + i)), larger(other, load(scores + (i + 16)))
    factor, lowest = splat(scale), splat(_LOWEST_POWER)
    shift, total = splat(0) - largest_lane(larger(top, other)) * factor, splat(0)
    for i in range(0, first, 32):
        store(weights + i // 2, splat(0))
    for i in range(first, last + 32, 32):
        low = rough_exp2(larger(fma(load(scores + i), factor, shift), lowest))
        high = rough_exp2(larger(fma(load(scores + (i + 16)), factor, shift), lowest))
        if i == last:
            low, high = (
                first_lanes(low, end - i, splat(0)),
                first_lanes(high, end - i - 16, splat(0)),
            )
        store(weights + (i >> 1), to_bf16(low, high))
        total = total + (low + high)
    for i in range(last + 32, length, 32):
        store(weights + i // 2, splat(0))
    weight: float = sum_of_lanes(total)
    return weight


@kernel
def attend_tiles(
    op: Op,
    model: Model,
    batch: Batch,
    span: Span,
    head: int,
    following: tuple[Span, int],
    scratch: int,
) -> None:
    """One KV head, for all the span's tokens. A tile's rows are (token, query head) pairs.

    Meanwhile it prefetches the KV of the `following` span and head.
    """
    size, group, stride = model.head_size, model.group_size, 4 * batch.scratch_stride
    padded_size, context = (size + 63) // 64 * 64, span.position + span.num_rows
    narrow = 4 * padded_size + 64  # the stride of rows as long as a head
    # See `tile_scratch_rows`.
    totals, queries = floats(scratch), scratch + stride
    mixed = queries + TILE_ROWS * narrow
    scores = queries + 2 * TILE_ROWS * stride
    weights = scores + TILE_ROWS * stride
    keys = weights + TILE_ROWS * stride
    values = keys + padded_size // 2 * stride

    table, stored = ints(batch.tables) + span.table, op.kv + 4 * head * size * model.block_size
    _copy_keys(model, table, context, stored, keys, stride)
    _copy_values(model, table, context, stored + 2 * size * model.block_size, values)
    scale = math.log2(math.e) / math.sqrt(size)
    tile_tokens = (TILE_ROWS + group - 1) // group
    next_span, next_head = following
    next_table, piece = ints(batch.tables) + next_span.table, 0
    next_stored = op.kv + 4 * next_head * size * model.block_size
    next_blocks = (next_span.position + next_span.num_rows - 1) // model.block_size + 1

    for first in range(0, span.num_rows * group, TILE_ROWS):
        num_rows = min(TILE_ROWS, span.num_rows * group - first)
        length = span.position + (first + num_rows - 1) // group + 1
        token, member = divmod(first, group)
        for i in range(num_rows):
            row, query = span.row + token, floats(queries + i * narrow)
            column = (head * group + member) * size
            source = floats(op.source) + (row * op.source_stride + column)
            for j in range(0, size, 16):
                prefetch(op.source + 4 * ((row + tile_tokens) * op.source_stride + column + j))
                prefetch(op.target + 4 * (row * op.target_stride + column + j))
            rotate(source, floats(batch.rotations) + row * size, size // 2, query)
            for j in range(size, (size + 31) // 32 * 32):
                query[j] = 0
            for j in range(0, size, 32):
                store(query + j // 2, to_bf16(load(query + j), load(query + (j + 16))))
            token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)

        for position in range(0, length, 64):
            for j in range(0, size, 32):
                pairs = keys + j // 2 * stride + 4 * position
                add_strip_products(length - position, queries + 2 * j, narrow, pairs, stride)
                piece = _fetch_piece(model, next_table, next_blocks, next_stored, piece)
            take_strip_sums(length - position, scores + 4 * position, stride)

        token, member = divmod(first, group)
        for i in range(num_rows):
            end = span.position + token + 1
            start = max(0, end - op.window) if op.window else 0
            totals[i] = _softmax_numerators(
                floats(scores + i * stride), start, end, length, scale, floats(weights + i * stride)
            )
            token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)

        for column in range(0, size, 64):
            columns = values + 2 * column * ((context + 31) // 32 * 32)
            for position in range(0, length, 32):
                pairs = columns + 2 * 64 * position
                add_strip_products(
                    size - column, weights + 2 * position, stride, pairs, 4 * TILE_ROW_BYTES
                )
                piece = _fetch_piece(model, next_table, next_blocks, next_stored, piece)
            take_strip_sums(size - column, mixed + 4 * column, narrow)

        token, member = divmod(first, group)
        for i in range(num_rows):
            column = (head * group + member) * size
            target = floats(op.target) + ((span.row + token) * op.target_stride + column)
            found, share = floats(mixed + i * narrow), np.float32(1) / totals[i]
            for j in range(0, size - 15, 16):
                store(target + j, load(found + j) * splat(share))
            for j in range(size - size % 16, size):
                target[j] = found[j] * share
            token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)
