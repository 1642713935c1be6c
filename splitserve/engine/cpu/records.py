"""What the runner hands to the kernels. Addresses are in bytes, strides in values."""

import struct
from enum import IntEnum
from typing import NamedTuple

from splitserve.engine.cpu.target import ATTENTION_ROWS, padded

ENTRY_POINT = "splitserve_forward"
WHOLE_SHARE = 1024
COUNTERS_PER_OP = 16  # items taken and items done, on a cache line each

# Attention takes the keys in chunks that start at multiples of this, so it fixes the order of sums.
CHUNK_TOKENS = 256
CHUNK_STRIDE = CHUNK_TOKENS + 16  # of its scores, with room for a vector's overrun
# The start of a thread's scratch: a tile's factors and scores, then five tables of two rows each.
CHUNK_FLOATS = (1 + ATTENTION_ROWS + 10) * CHUNK_STRIDE


def query_floats(head_stride: int) -> int:
    """Of the scratch that follows, for each query of a span. See `kernels/attention.py`."""
    return 32 + 2 * head_stride


class KvForm(IntEnum):
    """How attention multiplies the KV."""

    FP32 = 0
    BF16 = 1  # widened to fp32
    BF16_PAIRS = 2  # by bf16 queries and weights, two inputs an instruction


class Format(IntEnum):
    BF16 = 0  # columns i and i + LANES of a panel share a 32-bit lane
    FP16 = 1
    FP32 = 2
    INT8 = 3  # see `kernels/int8.py`
    ROTATED_INT8 = 4  # see `kernels/rotated_int8.py`
    CODED_BF16 = 5  # see `kernels/coded_bf16.py`


WEIGHT_BYTES = (2, 2, 4, 1, 1, 2)  # by format, once any codes are looked up
NUM_CODES = 16
CODED_HEADER_BYTES = 4  # for each column
WEIGHT_OFFSET = 128  # of rotated weights, which makes them unsigned
GROUP_INPUTS = 64  # int8 weights that share a scale


def column_bytes(stored: int, depth: int) -> int:
    """Of a packed matrix, for one output."""
    if stored == Format.ROTATED_INT8:
        return depth + 4
    if stored == Format.CODED_BF16:
        return CODED_HEADER_BYTES + depth * 3 // 2
    scale_bytes = 2 * (depth // GROUP_INPUTS) if stored == Format.INT8 else 0
    return depth * WEIGHT_BYTES[stored] + scale_bytes


TILE_ROWS, TILE_ROW_BYTES = 16, 64  # of one of AMX's registers
TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES
TILE_PANEL_COLUMNS = 32
BLOCK_TILE_ROWS = 2 * TILE_ROWS
STEP_BYTES = 2 * TILE_BYTES  # of either operand of a product, that are multiplied at once
BLOCK_SUMS_BYTES = 4 * TILE_BYTES
CHUNK_INPUTS = 64


def chunk_bytes(stored: int) -> int:
    """Of each stream of weights. See `tile_weights.py`."""
    return TILE_ROW_BYTES * (2 if stored == Format.INT8 else 3)


def tile_scratch_rows(head_size: int) -> int:
    """A row of totals; a tile's queries, results, scores and weights; then keys and values."""
    return 1 + 4 * TILE_ROWS + padded(head_size)


class Ending(IntEnum):
    """What a product in tiles does with its results."""

    STORE = 0
    ADD = 1
    SWIGLU = 2  # half of each panel gates the other half


class Kind(IntEnum):
    ADD_AND_NORM = 0
    MULTIPLY = 1
    ROTATE_AND_STORE = 2
    ATTEND = 3
    SWIGLU = 4
    ADD_BIAS = 5
    NORM_HEADS = 6
    QUANTIZE = 7
    TO_TERMS = 8
    MULTIPLY_TILES = 9
    ATTEND_TILES = 10


class Op(NamedTuple):
    """One instruction of the model's program."""

    kind: int
    sampled_only: int  # no later step reads its result, so only rows that sample need it
    source: int
    source_stride: int
    target: int = 0
    target_stride: int = 0
    width: int = 0  # padded columns of the target
    depth: int = 0  # padded columns of the source
    weights: int = 0
    format: int = 0
    kv: int = 0  # in block 0, the part of this op's layer; for a product, of the next to attend
    # A product prefetches that part of the batch's blocks, from and to these shares of them.
    fetch_from: int = 0
    fetch_to: int = 0
    window: int = 0  # the keys that a token attends to; 0 is all
    num_terms: int = 0  # that add up to an activation in tiles
    ending: int = 0
    weights_stride: int = 0  # in bytes, between the streams of weights in tiles
    side_table: int = 0  # their scales if they are int8, or their codes and corrections


class Model(NamedTuple):
    ops: int
    num_ops: int
    width: int
    norm_epsilon: float
    num_kv_heads: int
    group_size: int  # query heads for each KV head
    head_size: int
    head_stride: int  # the size, padded
    kv_form: int
    key_column: int  # where keys start in a row of queries, keys and values
    value_column: int
    block_size: int
    block_stride: int
    kv_item_bytes: int  # 4 for fp32, 2 for bf16
    layer_bytes: int  # of a block
    residual: int
    num_threads: int
    row_scales: int  # of the activations in tiles, one for each row; 0 if no op uses tiles


class Span(NamedTuple):
    """Neighbouring rows that hold neighbouring tokens of one sequence."""

    row: int
    num_rows: int
    position: int
    table: int  # where the sequence's block table starts in `Batch.tables`
    starts_with_bos: int  # the sequence does; known only where its position 0 is in the pass


class Batch(NamedTuple):
    """One pass over the model. Rows that sample come first, each a span of its own."""

    num_rows: int
    num_sampled: int
    num_spans: int
    spans: int
    counters: int  # [ops, COUNTERS_PER_OP], zeroed
    tables: int
    num_blocks: int  # in `tables`
    num_fetched_blocks: int  # the first of `tables`, which the products prefetch
    rotations: int  # [rows, head size]: the cosines, then the sines
    scratch: int  # [threads, scratch_size]
    scratch_size: int
    scratch_stride: int  # of the rows in which attention in tiles uses it


# Every field takes 8 bytes, as `primitives.reader` expects.
_LAYOUTS = {
    record: "".join("d" if kind is float else "q" for kind in record.__annotations__.values())
    for record in (Model, Batch)
}


def to_bytes(record: Model | Batch) -> bytes:
    return struct.pack(_LAYOUTS[type(record)], *record)
