"""Causal attention that reads the paged KV in place, with an online softmax.

A program takes one KV head of one span (see `batch.py`). The rows of its tile are pairs of token
and query head, so all the queries that share a key read it once. A prompt's span sees all its keys
and writes the result. A decode is cut along its keys into several spans, which `merge` joins.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key computes no NaN


@triton.jit
def _attend_to_tiles(
    state,
    queries,
    positions,
    kv,
    table,
    first_key,
    end_key,
    VALUES_OFFSET: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    IS_MASKED: tl.constexpr,
):
    top, total, mixed = state
    columns = tl.arange(0, queries.shape[1])[None, :]
    for start in range(first_key, end_key, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        inside = columns < HEAD_SIZE
        if IS_MASKED:
            # Unused slots may hold NaN, which a weight of zero would not hide.
            blocks = tl.load(table + keys // BLOCK_SIZE, keys < end_key, 0)
            inside = inside & (keys < end_key)[:, None]
        else:
            blocks = tl.load(table + keys // BLOCK_SIZE)
        slots = blocks.to(tl.int64) * BLOCK_STRIDE + keys % BLOCK_SIZE * HEAD_SIZE
        at = kv + slots[:, None] + columns
        scores = tl.dot(queries, tl.trans(tl.load(at, inside, 0.0)), input_precision="ieee")
        scores *= _LOG2_E * HEAD_SIZE**-0.5
        if IS_MASKED:
            visible = (keys[None, :] <= positions[:, None]) & (keys < end_key)[None, :]
            if WINDOW is not None:
                visible &= keys[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(at + VALUES_OFFSET, inside, 0.0)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)
    return top, total, mixed


@triton.jit
def attend(
    qkv,
    kv,
    tables,
    spans,
    attended,
    log_totals,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """With `log_totals` the spans are decodes', and results go to the span's index, not its row."""
    index, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    span = spans + 6 * index
    first_row, num_rows, position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    table, first_key, end_key = tables + tl.load(span + 3), tl.load(span + 4), tl.load(span + 5)
    if num_rows == 0:
        return
    if WINDOW is not None:
        first_key = tl.maximum(first_key, position + 1 - WINDOW)

    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    tokens = tl.arange(0, TILE_ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, TILE_ROWS) % GROUP
    rows = (first_row + tokens).to(tl.int64)
    columns = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    inside = (tokens < num_rows)[:, None] & (columns < HEAD_SIZE)
    query_heads = rows * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads
    queries = tl.load(qkv + query_heads[:, None] * HEAD_SIZE + columns, inside, 0.0)
    kv += kv_head * BLOCK_SIZE * HEAD_SIZE
    state = (
        tl.full([TILE_ROWS], _NO_SCORE, tl.float32),
        tl.zeros([TILE_ROWS], tl.float32),
        tl.zeros([TILE_ROWS, PADDED_HEAD_SIZE], tl.float32),
    )
    # A prompt's whole tiles before its first token are visible to every row, and need no mask.
    HAS_UNMASKED: tl.constexpr = log_totals is None and WINDOW is None
    for is_masked in tl.static_range(0 if HAS_UNMASKED else 1, 2):
        until = end_key if is_masked else position // TILE_KEYS * TILE_KEYS
        state = _attend_to_tiles(
            state,
            queries,
            position + tokens,
            kv,
            table,
            first_key,
            until,
            NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE,
            HEAD_SIZE,
            BLOCK_SIZE,
            BLOCK_STRIDE,
            WINDOW,
            TILE_KEYS,
            is_masked,
        )
        first_key = until

    top, total, mixed = state
    total = tl.maximum(total, 1.0)  # the top score alone weighs 1, unless no key was visible
    if log_totals is None:
        results = rows * NUM_HEADS + heads
    else:
        results = index * NUM_HEADS + heads
        tl.store(log_totals + results, top + tl.log2(total), tokens < num_rows)
    tl.store(attended + results[:, None] * HEAD_SIZE + columns, mixed / total[:, None], inside)


@triton.jit
def merge(
    partials,
    log_totals,
    decodes,
    attended,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    TILE_SPANS: tl.constexpr,
):
    """Average a decode's spans by their softmax totals. One program for each decode and head."""
    decode, head = decodes + 3 * (tl.program_id(0) // NUM_HEADS), tl.program_id(0) % NUM_HEADS
    row, first_span, end_span = tl.load(decode), tl.load(decode + 1), tl.load(decode + 2)
    columns = tl.arange(0, PADDED_HEAD_SIZE)
    top, total = tl.full([], _NO_SCORE, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([PADDED_HEAD_SIZE], tl.float32)
    for start in range(first_span, end_span, TILE_SPANS):
        spans = start + tl.arange(0, TILE_SPANS)
        results = spans * NUM_HEADS + head
        logs = tl.load(log_totals + results, spans < end_span, -float("inf"))
        inside = (spans < end_span)[:, None] & (columns < HEAD_SIZE)[None, :]
        parts = tl.load(partials + results[:, None] * HEAD_SIZE + columns[None, :], inside, 0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, fade = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        mixed = mixed * fade + tl.sum(parts * weights[:, None], 0)
        top, total = new_top, total * fade + tl.sum(weights)
    result = attended + (row.to(tl.int64) * NUM_HEADS + head) * HEAD_SIZE
    tl.store(result + columns, mixed / tl.maximum(total, 1.0), columns < HEAD_SIZE)
