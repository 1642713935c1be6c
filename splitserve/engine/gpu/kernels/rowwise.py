"""The fused steps between the matrix products. They compute in fp32 and round once."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    residual,
    update,
    weight,
    normed,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """One program a row."""
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + at, inside, 0.0).to(tl.float32)
    total += tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON)
    tl.store(normed + at, total * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def swiglu(gate_up, gated, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """A row of `gate_up` is the gate, then the values that it gates. One program a tile."""
    num_tiles = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // num_tiles).to(tl.int64)
    columns = tl.program_id(0) % num_tiles * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(gated + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotated(heads, inside, cos, sin, norm, EPSILON: tl.constexpr, HEAD_SIZE: tl.constexpr):
    """The two halves of some heads, after their norm (if `norm` is given) and RoPE."""
    first = tl.load(heads, inside, 0.0).to(tl.float32)
    second = tl.load(heads + HEAD_SIZE // 2, inside, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        scale = tl.rsqrt(squares / HEAD_SIZE + EPSILON)
        pairs = tl.arange(0, cos.shape[1])[None, :]
        in_head = pairs < HEAD_SIZE // 2
        first *= scale * tl.load(norm + pairs, in_head, 0.0).to(tl.float32)
        second *= scale * tl.load(norm + HEAD_SIZE // 2 + pairs, in_head, 0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def rotate_and_store(
    qkv,
    kv,
    slots,
    cosines,
    sines,
    query_norm,
    key_norm,
    EPSILON: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """Rotate a row's queries in place, and write its keys and values to its slot, if it has one."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    KV_WIDTH: tl.constexpr = NUM_KV_HEADS * HEAD_SIZE
    row = tl.program_id(0).to(tl.int64)
    qkv += row * (GROUP + 2) * KV_WIDTH
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    cos = tl.load(cosines + row * HALF + pairs, pairs < HALF, 0.0)
    sin = tl.load(sines + row * HALF + pairs, pairs < HALF, 0.0)
    slot = tl.load(slots + row)

    heads = tl.arange(0, PADDED_HEADS)[:, None]
    is_query = (heads < GROUP * NUM_KV_HEADS) & (pairs < HALF)
    queries = qkv + heads * HEAD_SIZE + pairs
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    is_kv = (kv_heads < NUM_KV_HEADS) & (pairs < HALF) & (slot >= 0)
    keys = qkv + GROUP * KV_WIDTH + kv_heads * HEAD_SIZE + pairs
    # Every load comes before any store, so that they are all in flight together.
    query_halves = _rotated(queries, is_query, cos, sin, query_norm, EPSILON, HEAD_SIZE)
    key_halves = _rotated(keys, is_kv, cos, sin, key_norm, EPSILON, HEAD_SIZE)
    value_halves = tl.load(keys + KV_WIDTH, is_kv), tl.load(keys + KV_WIDTH + HALF, is_kv)

    kv += (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * HEAD_SIZE
    stored = kv + kv_heads * BLOCK_SIZE * HEAD_SIZE + pairs
    for half in tl.static_range(2):
        tl.store(queries + half * HALF, query_halves[half], is_query)
        tl.store(stored + half * HALF, key_halves[half], is_kv)
        tl.store(stored + BLOCK_SIZE * KV_WIDTH + half * HALF, value_halves[half], is_kv)
