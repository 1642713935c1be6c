"""The sizes of layers that families of models spell in different ways."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from splitserve.config.spec import Count

Size = Annotated[int, Meta(ge=0, le=2**24)]
MOST_LAYERS = 4096


class Recurrence(msgspec.Struct, frozen=True, kw_only=True):
    """A layer that keeps one matrix of `key_size` x `value_size` for each value head.

    Mamba2's groups are its key heads, and its state size is their width.
    """

    kind: Literal["gated delta net", "Kimi delta attention", "Mamba2"]
    num_key_heads: Count
    key_size: Count
    num_value_heads: Count
    value_size: Count
    conv_width: Count  # the tokens that its convolution spans
    has_full_gate: bool = True  # or else the output's gate passes through one head's width
    value_bytes: int = 4  # of the matrix, which engines keep in float32 unless told otherwise


class Indexer(msgspec.Struct, frozen=True, kw_only=True):
    """What chooses the part of the context that a query reads."""

    num_heads: Count
    head_size: Count
    top_k: Count  # the tokens, or compressed entries, that it chooses
    block_size: Size = 0  # if it chooses whole blocks of tokens
    pool_size: Count = 1  # the tokens that share one of its keys
    shared_layers: tuple[int, ...] = ()  # these have none, and reuse an earlier layer's choice


class Compression(msgspec.Struct, frozen=True, kw_only=True):
    """DeepSeek V4's attention, which keeps a window and one entry for several older tokens."""

    ratios: tuple[Literal[0, 4, 128], ...]  # of each layer; at 0 it has only the window
    num_output_groups: Count
    output_rank: Count
