"""The CPU runner: cuts a step into passes, and runs each on the worker's threads."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from splitserve.engine.architecture import EMBEDDING
from splitserve.engine.checkpoint import Checkpoint
from splitserve.engine.cpu.compiled import load_kernels
from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.program import Program, all_matrices, weight_bytes
from splitserve.engine.cpu.records import (
    COUNTERS_PER_OP,
    TILE_ROWS,
    Batch,
    Model,
    Span,
    to_bytes,
)
from splitserve.engine.cpu.target import HAS_VNNI, may_use_tiles, padded
from splitserve.engine.cpu.tile_program import TileProgram
from splitserve.engine.runner import Chunk, KvMemory
from splitserve.engine.sampler import sample
from splitserve.errors import BadInput

_FETCHED_BYTES = 8 << 20  # a layer's KV that can wait in the last-level cache
_OVERREAD_BYTES = 4096  # attention's loads may run past the last block


class CpuRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        num_blocks: int,
        block_size: int,
        *,
        int8: bool = False,
        bf16_kv: bool = False,
        num_threads: int = 1,
        amx: bool = True,
        vnni: bool = True,
    ) -> None:
        self._config = config = checkpoint.config
        kv_type = np.dtype(bfloat16 if bf16_kv else np.float32)
        block_values = config.kv_values_per_token * block_size
        pool_bytes = kv_type.itemsize * num_blocks * block_values
        embedding = checkpoint.tensors[EMBEDDING]
        _check_fits(weight_bytes(checkpoint, int8=int8) + embedding.num_bytes, pool_bytes)
        self._kernels = load_kernels()
        # A block is [layers, KV heads, keys then values, head size * block size].
        self.pool = Arena(pool_bytes + _OVERREAD_BYTES).take(
            (num_blocks, config.num_hidden_layers, block_values // config.num_hidden_layers),
            kv_type,
        )
        self.kv = KvMemory(address_of(self.pool), num_blocks, self.pool[0].nbytes, kv_type.name)
        self._embedding = embedding.read()
        self._frequencies = np.array(checkpoint.inverse_frequencies, np.float32)
        self._program: Program
        is_bf16 = all(part.dtype == "BF16" for m in all_matrices(checkpoint) for part in m)
        if amx and (int8 or is_bf16) and may_use_tiles():
            self._program = TileProgram(checkpoint, self.pool, int8=int8)
        else:
            self._program = Program(checkpoint, self.pool, int8=int8, vnni=vnni and HAS_VNNI)
        # Exact programs differ by rounding alone, so each may go on from the other's KV.
        arithmetic = f"{self._program.int8_name}, BOS {self._program.bos}" if int8 else "cpu exact"
        self.weights_digest = checkpoint.digest(arithmetic)
        self._scratch = np.empty(0, np.float32)
        self._rotations = _rotations(0, 0, self._frequencies)  # by position, as far as needed
        self._model = Model(
            ops=address_of(self._program.ops),
            num_ops=len(self._program.ops),
            width=config.hidden_size,
            norm_epsilon=config.rms_norm_eps,
            num_kv_heads=config.num_kv_heads,
            group_size=config.num_attention_heads // config.num_kv_heads,
            head_size=config.head_size,
            head_stride=padded(config.head_size),
            kv_form=self._program.kv_form,
            key_column=self._program.key_column,
            value_column=self._program.value_column,
            block_size=block_size,
            block_stride=block_values,
            kv_item_bytes=kv_type.itemsize,
            layer_bytes=self.pool[0, 0].nbytes,
            residual=address_of(self._program.residual),
            num_threads=num_threads,
            row_scales=self._program.row_scales,
        )
        # Between passes these threads sleep on a lock; only within one do they spin.
        self._threads = ThreadPoolExecutor(max(1, num_threads - 1), "kernels")

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        return [
            sample(logits, chunk.sampling, chunk.start + len(chunk.token_ids))
            for chunk, logits in self._step(chunks)
            if chunk.sampling
        ]

    def logits(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Write the chunks' KV. Returns [chunks that sample, vocabulary]."""
        rows = [logits.copy() for _, logits in self._step(chunks)]
        return np.array(rows, np.float32).reshape(-1, self._config.vocab_size)

    def _step(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, NDArray[np.float32]]]:
        """Each chunk that samples, with logits that last until the next pass."""
        for pieces in _passes(chunks, self._program.pass_rows):
            self._compute(pieces)
            sampling = (piece for piece in pieces if piece.sampling)
            yield from zip(
                sampling, self._program.logits[:, : self._config.vocab_size], strict=False
            )

    def _compute(self, chunks: list[Chunk]) -> None:
        token_ids, spans, tables = _lay_out(chunks, self._model.block_size, self._program)
        # The kernels turn these into addresses unchecked.
        assert min(tables) >= 0 and max(tables) < self.kv.num_blocks, "no such block"
        assert min(token_ids) >= 0 and max(token_ids) < self._config.vocab_size, "no such token"
        program, num_rows = self._program, len(token_ids)
        program.residual[:num_rows] = program.update[:num_rows] = 0
        program.residual[:num_rows, : self._model.width] = self._embedding.take(token_ids, axis=0)

        positions = [span.position + i for span in spans for i in range(span.num_rows)]
        if max(positions) >= len(self._rotations):
            more = _rotations(len(self._rotations), max(positions) + 1024, self._frequencies)
            self._rotations = np.concatenate((self._rotations, more))
        rotations = self._rotations.take(positions, axis=0)
        table_array, span_array = np.array(tables, np.int64), np.array(spans, np.int64)
        counters = np.zeros(len(program.ops) * COUNTERS_PER_OP, np.int64)
        scratch_stride = padded(max(max(positions) + 32, self._model.head_size)) + 16
        scratch_size = program.scratch_size(scratch_stride)
        if (needed := self._model.num_threads * scratch_size) > len(self._scratch):
            self._scratch = Arena(8 * needed).take((2 * needed,))  # with room to grow
        batch = Batch(
            num_rows=num_rows,
            num_sampled=sum(chunk.sampling is not None for chunk in chunks),
            num_spans=len(spans),
            spans=address_of(span_array),
            counters=address_of(counters),
            tables=address_of(table_array),
            num_blocks=len(tables),
            num_fetched_blocks=min(len(tables), _FETCHED_BYTES // self._model.layer_bytes),
            rotations=address_of(rotations),
            scratch=address_of(self._scratch),
            scratch_size=scratch_size,
            scratch_stride=scratch_stride,
        )
        # Nobody waits for these: a thread that wakes after the pass finds every item taken, and
        # touches only the counters, which their arguments keep alive.
        for thread in range(1, self._model.num_threads):
            self._threads.submit(self._forward, batch, counters, thread)
        self._forward(batch, counters, 0)

    def _forward(self, batch: Batch, counters: NDArray[np.int64], thread: int) -> None:
        self._kernels.forward(to_bytes(self._model), to_bytes(batch), thread)


def _rotations(first: int, end: int, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
    # Angles are rounded to fp32 as in transformers, since models were trained that way.
    angles = np.outer(np.arange(first, end, dtype=np.float32), frequencies).astype(np.float64)
    return np.concatenate((np.cos(angles), np.sin(angles)), axis=1, dtype=np.float32)


def _passes(chunks: Sequence[Chunk], most_rows: int) -> Iterator[list[Chunk]]:
    """The chunks in order, cut into passes of even size that fill their tiles."""
    total = sum(len(chunk.token_ids) for chunk in chunks)
    if total <= most_rows:
        yield from [list(chunks)] if total else []
        return
    num_passes = -(-total // most_rows)
    size = -(-total // (num_passes * TILE_ROWS)) * TILE_ROWS
    pieces: list[Chunk] = []
    room = size
    for chunk in chunks:
        taken = 0
        while token_ids := chunk.token_ids[taken : taken + room]:
            is_last = taken + len(token_ids) == len(chunk.token_ids)
            sampling = chunk.sampling if is_last else None
            pieces.append(Chunk(token_ids, chunk.start + taken, chunk.blocks, sampling))
            taken, room = taken + len(token_ids), room - len(token_ids)
            if room == 0:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _lay_out(
    chunks: list[Chunk], block_size: int, program: Program
) -> tuple[list[int], list[Span], list[int]]:
    """Give each token a row, those that sample first. Returns tokens, spans and block tables."""
    token_ids = [chunk.token_ids[-1] for chunk in chunks if chunk.sampling]
    sampled: list[Span] = []
    others: list[Span] = []
    tables: list[int] = []
    for chunk in chunks:
        count = len(chunk.token_ids)
        num_blocks = -(-(chunk.start + count) // block_size)
        assert chunk.start >= 0 and 0 < num_blocks <= len(chunk.blocks), "too few blocks"
        place = len(tables), chunk.start == 0 and chunk.token_ids[0] == program.bos
        if chunk.sampling:
            count -= 1
            sampled.append(Span(len(sampled), 1, chunk.start + count, *place))
        for first in range(0, count, program.span_rows):
            num_rows = min(program.span_rows, count - first)
            others.append(Span(len(token_ids) + first, num_rows, chunk.start + first, *place))
        token_ids += chunk.token_ids[:count]
        tables += chunk.blocks[:num_blocks]
    return token_ids, sampled + others, tables


def _check_fits(weight_bytes: int, pool_bytes: int) -> None:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weight_bytes + pool_bytes > memory_bytes:
        advice = "lower --kv-blocks" if weight_bytes < memory_bytes else "use a smaller model"
        raise BadInput(
            f"{weight_bytes / 1e9:.1f} GB of weights and {pool_bytes / 1e9:.1f} GB of KV blocks "
            f"exceed this machine's {memory_bytes / 1e9:.1f} GB of memory: {advice}"
        )
