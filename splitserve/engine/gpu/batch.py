"""A step's chunks as one array of int32, which reaches the GPU in one copy."""

import struct
from array import array
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from splitserve.engine.gpu.tiles import Tiling
from splitserve.engine.runner import Chunk, Sampling
from splitserve.engine.sampler import uniform

Part = TypeVar("Part")

SPAN_FIELDS, DECODE_FIELDS = 6, 3
_GREEDY = (0, 0, 0, 0)
_NO_SLOT = -1
_FEWEST_SPAN_KEYS = 64
# Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


class Batch(NamedTuple, Generic[Part]):
    """Flat lists on the host, and tensors on the device. A row is one token.

    A span is what one program of attention computes: its first row, its number of rows, its first
    position, where its block table starts in `tables`, and its first and end key.
    """

    token_ids: Part
    positions: Part
    slots: Part  # block * block size + place in the block
    sampled_rows: Part
    options: Part  # for each sampled row, the bits of the sampling kernel's four floats
    prefill_spans: Part
    decode_spans: Part
    decodes: Part  # for each chunk of one token: its row, and its first and end span
    tables: Part  # last, so that its length moves nothing that a graph points to


def lay_out(chunks: Sequence[Chunk], block_size: int, tiling: Tiling) -> Batch[list[int]]:
    batch: Batch[list[int]] = Batch(*([] for _ in Batch._fields))
    token_ids, positions, slots, sampled_rows, options, _, decode_spans, decodes, tables = batch
    # Spans of about equal length keep every multiprocessor busy, however ragged the batch.
    num_keys = sum(chunk.start + 1 for chunk in chunks if len(chunk.token_ids) == 1)
    most_keys = max(-(-num_keys // tiling.num_decode_spans), _FEWEST_SPAN_KEYS)
    for chunk in chunks:
        row, table, start, blocks = len(token_ids), len(tables), chunk.start, chunk.blocks
        end = start + len(chunk.token_ids)
        num_blocks = -(-end // block_size)
        assert 0 <= start < end and num_blocks <= len(blocks), "too few blocks"
        token_ids += chunk.token_ids
        tables += blocks[:num_blocks]
        if end - start == 1:
            positions.append(start)
            slots.append(blocks[num_blocks - 1] * block_size + start % block_size)
            first_span = len(decode_spans) // SPAN_FIELDS
            keys = -(-end // -(-end // most_keys))
            keys += -keys % tiling.decode.keys
            for first in range(0, end, keys):
                decode_spans += (row, 1, start, table, first, min(first + keys, end))
            decodes += (row, first_span, len(decode_spans) // SPAN_FIELDS)
        else:
            positions += range(start, end)
            slots += [
                blocks[p // block_size] * block_size + p % block_size for p in positions[row:]
            ]
            # Those with the most keys start first, so that the short ones fill the end.
            for first in reversed(range(start, end, tiling.span_tokens)):
                count = min(tiling.span_tokens, end - first)
                span = (row + first - start, count, first, table, 0, first + count)
                batch.prefill_spans.extend(span)
        if chunk.sampling:
            sampled_rows.append(len(token_ids) - 1)
            options += sampling_options(chunk.sampling, end)
    return batch


def sampling_options(sampling: Sampling, position: int) -> tuple[int, ...]:
    if sampling.temperature == 0:
        return _GREEDY
    coldness = min(max(1 / sampling.temperature, 1e-30), 1e30)
    top_k = min(sampling.top_k or 0, 1 << 24)
    floats = struct.pack("4f", coldness, top_k, sampling.top_p, uniform(sampling.seed, position))
    return struct.unpack("4i", floats)


def pad(batch: Batch[list[int]], num_rows: int, tiling: Tiling) -> None:
    """Give a batch of decodes the sizes of a graph. The added rows write no KV and see no keys."""
    for row in range(len(batch.token_ids), num_rows):
        batch.token_ids.append(0)
        batch.positions.append(0)
        batch.slots.append(_NO_SLOT)
        batch.sampled_rows.append(row)
        batch.options.extend(_GREEDY)
        batch.decodes.extend((row, 0, 0))
    missing = SPAN_FIELDS * (num_rows + tiling.num_decode_spans) - len(batch.decode_spans)
    assert missing >= 0
    batch.decode_spans.extend([0] * missing)


def pack(batch: Batch[list[int]]) -> Tensor:
    packed = array("i")
    for part in batch:
        packed.fromlist(part)
        packed.fromlist([0] * (-len(part) % _ALIGNMENT))
    return torch.frombuffer(packed, dtype=torch.int32)


def unpack(packed: Tensor, batch: Batch[list[int]]) -> Batch[Tensor]:
    """Views of `pack(batch)`, wherever it has been copied to. The tables run to its end."""
    parts, start = [], 0
    for part in batch[:-1]:
        parts.append(packed[start : start + len(part)])
        start += len(part) + -len(part) % _ALIGNMENT
    return Batch._make([*parts, packed[start:]])
