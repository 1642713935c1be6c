"""DeepSeek's sparse and compressed attention and MiniMax's block-sparse one, in the same terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from harness.plan.costs.layers.layer import Matrix, Reach
from harness.plan.costs.tables.attention import KV_BYTES
from splitserve.config.model_config import ModelConfig
from splitserve.config.quantization import BF16, Precision
from splitserve.config.spec import KvDtype

# The tables' names. DeepSeek V4 has one kind for each of its ratios.
Kind = Literal["dsa", "dsa_skip_indexer", "msa", "dsv4_csa", "dsv4_hca", "dsv4_window"]
V4_KINDS: dict[int, Kind] = {4: "dsv4_csa", 128: "dsv4_hca", 0: "dsv4_window"}
_NAMES = {"dsa": "sparse", "msa": "block-sparse", "dsv4": "compressed"}


class Precisions(NamedTuple):
    inputs: Precision
    output: Precision
    indexer: Precision
    kv: KvDtype


class _Rows(NamedTuple):
    """Rows of a matrix, which tensor parallelism slices into at most `num_parts`."""

    size: int
    num_parts: int = 1

    def on_one_of(self, tp: int) -> int:
        return self.size // min(tp, self.num_parts)


class _Projection(NamedTuple):
    outputs: tuple[_Rows, ...]
    inputs: _Rows
    precision: Precision


@dataclass(frozen=True, kw_only=True)
class SparseShape:
    """A query reads a window of tokens, and at most `top_k` of the entries that are cached."""

    kind: Kind
    width: int
    num_heads: int
    num_kv_heads: int = 1
    num_output_groups: int = 0
    head_values: int  # of a key and a value together
    projections: tuple[_Projection, ...]
    precisions: Precisions
    head_bytes: float  # of one KV head's entry
    ratio: int = 1  # the tokens to an entry. At 0 there are no entries
    top_k: float
    window: int = 0
    # For each token of the context: its index key's bytes, and the values that a scan multiplies.
    index_bytes: float = 0
    index_values: float = 0
    # The tokens that wait to be compressed, and the bytes of each.
    num_waiting: int = 0
    waiting_bytes: float = 0

    @property
    def name(self) -> str:
        return f"{_NAMES[self.kind.partition('_')[0]]} attention"

    def matrices(self, tp: int) -> list[Matrix]:
        return [
            Matrix(sum(rows.on_one_of(tp) for rows in outputs), inputs.on_one_of(tp), precision)
            for outputs, inputs, precision in self.projections
        ]

    def entry_bytes(self, tp: int) -> float:
        return -(-self.num_kv_heads // tp) * self.head_bytes

    def pair_values(self, tp: int) -> int:
        return self.num_heads // tp * self.head_values

    def reach(self, of_tokens: Callable[[float], Reach]) -> Reach:
        """In entries. `of_tokens` gives the reach of a query that reads at most so many tokens."""
        near = of_tokens(self.window)
        if not self.ratio:
            return near
        far = of_tokens(self.top_k * self.ratio)
        return Reach(near.fixed + far.fixed / self.ratio, near.share + far.share / self.ratio)


def sparse_shape(config: ModelConfig, kind: Kind, precisions: Precisions) -> SparseShape:
    if kind == "msa":
        return _block_sparse(config, precisions)
    build = _compressed if kind in V4_KINDS.values() else _latent
    return build(config, kind, precisions)


def _latent(config: ModelConfig, kind: Kind, precisions: Precisions) -> SparseShape:
    """In fp8, FlashMLA keeps a float32 scale for 128 values, and the rotary part in 16 bits."""
    index, heads, hidden = config.indexer, config.num_attention_heads, _Rows(config.hidden_size)
    assert index is not None
    rank, rope, inputs = config.kv_lora_rank, config.qk_rope_head_dim, precisions.inputs
    queries = _Rows(config.q_lora_rank or config.hidden_size)
    key_size, value_size = config.qk_nope_head_dim, config.v_head_dim
    projections = [
        _Projection((_Rows(config.q_lora_rank + rank + rope),), hidden, inputs),
        _Projection((_Rows(heads * (key_size + rope), heads),), queries, inputs),
        _Projection((_Rows(heads * (key_size + value_size), heads),), _Rows(rank), inputs),
        _Projection((hidden,), _Rows(heads * value_size, heads), precisions.output),
    ]
    index_width, scans = index.num_heads * index.head_size, (kind == "dsa") / index.pool_size
    if scans:
        keys = index.head_size * (2 if index.pool_size > 1 else 1)  # pooling has a gate
        projections += [
            _Projection((_Rows(index_width),), queries, precisions.indexer),
            _Projection((_Rows(keys + index.num_heads),), hidden, BF16),
        ]
    return SparseShape(
        kind=kind,
        width=config.hidden_size,
        num_heads=heads,
        head_values=2 * rank + rope,
        projections=tuple(projections),
        precisions=precisions,
        head_bytes=rank * (1 + 4 / 128 if precisions.kv == "fp8" else 2) + 2 * rope,
        top_k=index.top_k,
        index_bytes=scans * (index.head_size + 4),
        index_values=scans * index_width,
    )


def _block_sparse(config: ModelConfig, precisions: Precisions) -> SparseShape:
    index, heads, hidden = config.indexer, config.num_attention_heads, _Rows(config.hidden_size)
    assert index is not None
    size, num_kv = config.head_size, config.num_kv_heads
    inputs = (
        _Rows(heads * size * (1 + config.attn_output_gate), heads),
        _Rows(2 * num_kv * size, num_kv),
        _Rows(index.num_heads * index.head_size, index.num_heads),
        _Rows(index.head_size),
    )
    return SparseShape(
        kind="msa",
        width=config.hidden_size,
        num_heads=heads,
        num_kv_heads=num_kv,
        head_values=2 * size,
        projections=(
            _Projection(inputs, hidden, precisions.inputs),
            _Projection((hidden,), _Rows(heads * size, heads), precisions.output),
        ),
        precisions=precisions,
        head_bytes=2 * size * KV_BYTES[precisions.kv],
        top_k=index.top_k,
        index_bytes=2 * index.head_size,
        index_values=index.num_heads * index.head_size,
    )


def _compressed(config: ModelConfig, kind: Kind, precisions: Precisions) -> SparseShape:
    """One entry is both key and value. In fp8 it has 8 bytes of scales and a 16-bit rotary part."""
    index, sizes, hidden = config.indexer, config.compression, _Rows(config.hidden_size)
    assert index is not None and sizes is not None
    heads, size, groups = config.num_attention_heads, config.head_size, sizes.num_output_groups
    queries = _Rows(config.q_lora_rank or config.hidden_size)
    grouped = _Rows(groups * sizes.output_rank, groups)
    projections = [
        _Projection((_Rows(config.q_lora_rank + size),), hidden, precisions.inputs),
        _Projection((_Rows(heads * size, heads),), queries, precisions.inputs),
        _Projection((grouped,), _Rows(max(heads * size // groups, 1)), precisions.output),
        _Projection((hidden,), grouped, precisions.output),
    ]
    ratio = next(ratio for ratio, each in V4_KINDS.items() if each == kind)
    index_width, has_index = index.num_heads * index.head_size, kind == "dsv4_csa"
    # A compressor takes a value and a score for each token. With an indexer, its spans overlap.
    overlap = 1 + has_index
    compressed = 2 * overlap * (size + has_index * index.head_size)
    if ratio:
        projections.append(
            _Projection((_Rows(compressed + has_index * index.num_heads),), hidden, BF16)
        )
    if has_index:
        projections.append(_Projection((_Rows(index_width),), queries, precisions.indexer))
    return SparseShape(
        kind=kind,
        width=config.hidden_size,
        num_heads=heads,
        num_output_groups=groups,
        head_values=2 * size,
        projections=tuple(projections),
        precisions=precisions,
        head_bytes=size + config.qk_rope_head_dim + 8 if precisions.kv == "fp8" else 2 * size,
        ratio=ratio,
        top_k=index.top_k if has_index else math.inf,
        window=config.sliding_window,
        index_bytes=(index.head_size + 4) / ratio if has_index else 0,
        index_values=index_width / ratio if has_index else 0,
        num_waiting=overlap * ratio,
        waiting_bytes=4 * compressed if ratio else 0,
    )
