"""`sampler.sample` on the device, with one program a row and no sort.

The tokens that top-k or top-p keep are those above a cut, and the first few that equal it. The cut
is found by bisection, each round of which is one pass over logits that lie in the L2 cache.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3e38)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _read(logits, start, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """Logits are finite or +inf from here on. Past the vocabulary they are -inf."""
    tokens = start + tl.arange(0, TILE)
    values = tl.load(logits + tokens, tokens < VOCAB_SIZE, 0.0).to(tl.float32)
    return tl.where(tokens < VOCAB_SIZE, tl.where(values > _LOWEST, values, _LOWEST), -_INFINITY)


@triton.jit
def _split(logits, pivot, top, coldness, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The weight above `pivot`, the least logit above it, and the greatest that is not.

    `coldness` is 1 / temperature. With None every token weighs 1, which counts them.
    """
    weights = tl.zeros([TILE], tl.float32)
    above, below = tl.full([TILE], _INFINITY, tl.float32), tl.full([TILE], -_INFINITY, tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        values = _read(logits, start, VOCAB_SIZE, TILE)
        is_above = values > pivot
        if coldness is None:
            weights += is_above.to(tl.float32)
        else:
            weights += tl.where(is_above, tl.exp((values - top) * coldness), 0.0)
        above = tl.minimum(above, tl.where(is_above, values, _INFINITY))
        below = tl.maximum(below, tl.where(is_above, -_INFINITY, values))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def _cut(logits, needed, low, top, coldness, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The greatest logit that, with all above it, weighs `needed`; and the weight above it."""
    high, weight_above = top, tl.zeros([], tl.float32)
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((low < pivot) & (pivot < high), pivot, low)
        weight, above, below = _split(logits, pivot, top, coldness, VOCAB_SIZE, TILE)
        if weight >= needed:
            low = above
        else:
            high, weight_above = below, weight
    return low, weight_above


@triton.jit
def _draw(logits, cut, num_ties, goal, top, coldness, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The kept token, in order of id, at which the weights add up to `goal`; else the last."""
    chosen, start = tl.full([], -1, tl.int32), tl.zeros([], tl.int32)
    while (start < VOCAB_SIZE) & (goal > 0):
        values = _read(logits, start, VOCAB_SIZE, TILE)
        ties = (values == cut).to(tl.float32)
        is_kept = (values > cut) | ((values == cut) & (tl.cumsum(ties) <= num_ties))
        weights = tl.where(is_kept, tl.exp((values - top) * coldness), 0.0)
        begins_short = (weights > 0) & (tl.cumsum(weights) - weights < goal)
        chosen = tl.maximum(chosen, tl.max(tl.where(begins_short, start + tl.arange(0, TILE), -1)))
        num_ties -= tl.sum(ties)
        goal -= tl.sum(weights)
        start += TILE
    return chosen


@triton.jit
def sample(logits, settings, tokens, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """A row of `settings` is 1 / temperature (0 for greedy), top-k (0 for all), top-p, a draw."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB_SIZE
    coldness, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, uniform = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)

    tops, starts = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE):
        values = _read(logits, start, VOCAB_SIZE, TILE)
        starts, tops = tl.where(values > tops, start, starts), tl.maximum(tops, values)
    top = tl.max(tops)
    token = tl.min(tl.where(tops == top, starts + tl.arange(0, TILE), VOCAB_SIZE))

    if (coldness > 0) & (top > _LOWEST) & (top < _INFINITY):
        cut, num_ties = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
        if top_k > 0:
            cut, num_above = _cut(logits, top_k, cut, top, None, VOCAB_SIZE, TILE)
            num_ties = top_k - num_above
        total, _, _ = _split(logits, cut, top, coldness, VOCAB_SIZE, TILE)
        total += num_ties * tl.exp((cut - top) * coldness)
        if top_p < 1:
            most_ties, old_cut = num_ties, cut
            cut, weight_above = _cut(logits, top_p * total, cut, top, coldness, VOCAB_SIZE, TILE)
            each = tl.maximum(tl.exp((cut - top) * coldness), 1e-30)
            num_ties = tl.maximum(tl.ceil((top_p * total - weight_above) / each), 1.0)
            num_ties = tl.where(cut == old_cut, tl.minimum(num_ties, most_ties), num_ties)
            total = weight_above + num_ties * each
        token = _draw(logits, cut, num_ties, uniform * total, top, coldness, VOCAB_SIZE, TILE)
    tl.store(tokens + row, token)
