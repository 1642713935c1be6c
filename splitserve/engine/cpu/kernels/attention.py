"""Causal attention, a chunk of keys at a time. Prefill and decode run the same code.

As in FlashAttention, a query keeps its largest score so far and rescales its sums when that grows,
so a chunk is read from memory once for all of a span's queries. Chunks start at fixed positions,
and a token that a query cannot see adds exactly zero, so a result depends on no other row.
"""

import math

import numpy as np

from splitserve.engine.cpu.kernels.attention_tiles import mix_tile, score_tile
from splitserve.engine.cpu.kernels.avx512 import rough_exp2, to_bf16
from splitserve.engine.cpu.kernels.primitives import (
    VECTOR_LANES,
    Pointer,
    exp,
    first_lane,
    floats,
    fma,
    inlined,
    ints,
    kernel,
    larger,
    largest_lane,
    load,
    splat,
    store,
    sum_of_lanes,
)
from splitserve.engine.cpu.kernels.rope import rotate
from splitserve.engine.cpu.records import (
    CHUNK_FLOATS,
    CHUNK_STRIDE,
    CHUNK_TOKENS,
    Batch,
    KvForm,
    Model,
    Op,
    Span,
    query_floats,
)
from splitserve.engine.cpu.target import ATTENTION_ROWS, ATTENTION_VECTORS, HAS_BF16_DOT, LANES

# A query's row of scratch: these two vectors, the query, and its weighted sum of values.
_TOP, _TOTAL, _QUERY = 0, VECTOR_LANES, 2 * VECTOR_LANES
_STEP = 2 * VECTOR_LANES  # the scores that fill a vector of bf16
# A chunk's tables. For each piece: its keys, its values, and its place. For each token: its values,
# and the keys to prefetch meanwhile.
_KEYS, _PIECE_VALUES, _POSITIONS, _VALUES, _FETCHED = (i * CHUNK_STRIDE for i in range(5))

query_floats_of = kernel(query_floats)


@kernel
def _locate(
    model: Model, batch: Batch, span: Span, stored: int, start: int, end: int, tables: Pointer
) -> None:
    """Fill the tables for those tokens of the head whose keys in block 0 are at `stored`."""
    item_bytes, block_size, blocks = model.kv_item_bytes, model.block_size, ints(batch.tables)
    block_bytes, token_bytes = item_bytes * model.block_stride, item_bytes * model.head_size
    key_bytes = 2 if model.kv_form == KvForm.BF16 else 4
    block, slot = divmod(start + span.table * block_size, block_size)
    lead = CHUNK_TOKENS // block_size + 1  # past a sequence's end, this reaches the next one's
    token = piece = 0
    while start + token < end:
        count = min(LANES, block_size - slot, end - start - token)
        keys = stored + blocks[block] * block_bytes
        ahead = stored + blocks[min(block + lead, batch.num_blocks - 1)] * block_bytes
        tables[_KEYS + piece], tables[_POSITIONS + piece] = keys + slot * key_bytes, token
        tables[_PIECE_VALUES + piece] = tables[_KEYS + piece] + block_size * token_bytes
        for i in range(count):
            tables[_VALUES + token + i] = keys + (block_size + slot + i) * token_bytes
            tables[_FETCHED + token + i] = ahead + (slot + i) * token_bytes
        token, piece = token + count, piece + 1
        block, slot = (block + 1, 0) if slot + count == block_size else (block, slot + count)
    # Spare pieces fill the last tile. A last token's partner has no weight, but must be finite.
    for spare in range(piece, piece + 2 * ATTENTION_VECTORS):
        tables[_KEYS + spare] = tables[_PIECE_VALUES + spare] = tables[_KEYS]
        tables[_POSITIONS + spare] = token
    tables[_VALUES + token] = tables[_FETCHED + token] = tables[_VALUES]


@inlined
def _begin(model: Model, query: Pointer, rotation: Pointer, row: Pointer) -> None:
    size, target = model.head_size, row + _QUERY
    store(row + _TOP, splat(-1e30))  # finite, so that a hidden chunk makes no NaN
    store(row + _TOTAL, splat(0))
    rotate(query, rotation, size // 2, target)
    if HAS_BF16_DOT and model.kv_form == KvForm.BF16_PAIRS:
        for i in range(0, size, _STEP):
            store(target + i // 2, to_bf16(load(target + i), load(target + (i + VECTOR_LANES))))
    for i in range(0, model.head_stride, VECTOR_LANES):
        store(target + (model.head_stride + i), splat(0))


@inlined
def _hide(scores: Pointer, first_seen: int, end_seen: int, length: int) -> None:
    """To the end of the last step."""
    for i in range(min(first_seen, length)):
        scores[i] = -np.inf
    end = (length + _STEP - 1) & -_STEP
    for i in range(max(end_seen, 0), end, VECTOR_LANES):
        store(scores + i, splat(-np.inf))


@inlined
def _raise_top(scores: Pointer, length: int, row: Pointer) -> float:
    """Returns the query's largest score before, less that after."""
    top = other = before = load(row + _TOP)
    for i in range(0, length, _STEP):
        top = larger(top, load(scores + i))
        other = larger(other, load(scores + (i + VECTOR_LANES)))
    top = largest_lane(larger(top, other))
    store(row + _TOP, top)
    difference: float = first_lane(before - top)
    return difference


@inlined
def _weigh(
    model: Model, scores: Pointer, length: int, scale: float, factor: float, row: Pointer
) -> None:
    """Turn scores into unnormalised weights, in place."""
    top, total = load(row + _TOP), load(row + _TOTAL) * splat(factor)
    if HAS_BF16_DOT and model.kv_form == KvForm.BF16_PAIRS:
        times = splat(scale * math.log2(math.e))
        shift = splat(0) - top * times
        for i in range(0, length, _STEP):
            low = rough_exp2(fma(load(scores + i), times, shift))
            high = rough_exp2(fma(load(scores + (i + VECTOR_LANES)), times, shift))
            store(scores + (i >> 1), to_bf16(low, high))
            total = total + (low + high)
    else:
        for i in range(0, length, VECTOR_LANES):
            weights = exp((load(scores + i) - top) * splat(scale))
            store(scores + i, weights)
            total = total + weights
    store(row + _TOTAL, total)


@inlined
def _finish(model: Model, row: Pointer, target: Pointer) -> None:
    size, mixed = model.head_size, row + (_QUERY + model.head_stride)
    share = np.float32(1) / sum_of_lanes(load(row + _TOTAL))
    for i in range(0, size - VECTOR_LANES + 1, VECTOR_LANES):
        store(target + i, load(mixed + i) * splat(share))
    for i in range(size & -VECTOR_LANES, size):
        target[i] = mixed[i] * share


@kernel
def attend(op: Op, model: Model, batch: Batch, span: Span, head: int, scratch: int) -> None:
    """One KV head, for all the span's tokens. A tile's rows are (token, query head) pairs."""
    size, group, item_bytes = model.head_size, model.group_size, model.kv_item_bytes
    factors, scores = floats(scratch), floats(scratch) + CHUNK_STRIDE
    tables = ints(scratch + 4 * (1 + ATTENTION_ROWS) * CHUNK_STRIDE)
    rows, stride = floats(scratch) + CHUNK_FLOATS, query_floats_of(model.head_stride)

    for token in range(span.num_rows):
        source = floats(op.source) + (span.row + token) * op.source_stride
        rotation = floats(batch.rotations) + (span.row + token) * size
        for member in range(group):
            row = rows + (token * group + member) * stride
            _begin(model, source + (head * group + member) * size, rotation, row)

    depth = size // 2 if model.kv_form == KvForm.BF16_PAIRS else size
    row_bytes = size // depth * item_bytes * model.block_size
    stored = op.kv + head * 2 * depth * row_bytes
    context, scale = span.position + span.num_rows, 1 / math.sqrt(size)
    window = op.window if op.window else context
    for start in range(max(0, span.position + 1 - window) & -CHUNK_TOKENS, context, CHUNK_TOKENS):
        _locate(model, batch, span, stored, start, min(start + CHUNK_TOKENS, context), tables)
        is_first = True  # that tile prefetches: the values with its keys, then the next keys
        seen = span.position + 1 - start  # of the chunk's keys, by the span's first token
        for first in range(max(0, 1 - seen) * group, span.num_rows * group, ATTENTION_ROWS):
            count = min(ATTENTION_ROWS, span.num_rows * group - first)
            length = min(seen + (first + count - 1) // group, CHUNK_TOKENS)
            tile = rows + first * stride
            piece = 0
            while tables[_POSITIONS + piece] < length:
                score_tile(
                    model.kv_form,
                    count,
                    tile + _QUERY,
                    stride,
                    scores,
                    depth,
                    row_bytes,
                    tables + (_KEYS + piece),
                    tables + (_POSITIONS + piece),
                    tables + ((_PIECE_VALUES if is_first else _KEYS + ATTENTION_VECTORS) + piece),
                )
                piece += ATTENTION_VECTORS
            if seen < CHUNK_TOKENS or op.window:
                for i in range(count):
                    end_seen = seen + (first + i) // group
                    _hide(scores + i * CHUNK_STRIDE, end_seen - window, end_seen, length)
            for i in range(count):
                factors[i] = _raise_top(scores + i * CHUNK_STRIDE, length, tile + i * stride)
            store(factors, exp(load(factors) * splat(scale)))  # that shrink the earlier weights
            for i in range(count):
                row = tile + i * stride
                _weigh(model, scores + i * CHUNK_STRIDE, length, scale, factors[i], row)
            for i in range(0, size, ATTENTION_VECTORS * LANES):
                mix_tile(
                    model.kv_form,
                    count,
                    scores,
                    tile + (_QUERY + model.head_stride + i),
                    stride,
                    factors,
                    length,
                    tables + _VALUES,
                    tables + (_FETCHED if is_first else _VALUES),
                    i * item_bytes,
                )
            is_first = False

    for token in range(span.num_rows):
        target = floats(op.target) + (span.row + token) * op.target_stride
        for member in range(group):
            row = rows + (token * group + member) * stride
            _finish(model, row, target + (head * group + member) * size)
