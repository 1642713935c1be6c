"""The GPU runner: a step of decodes replays a CUDA graph, and any other launches its kernels."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from splitserve.engine import sampler
from splitserve.engine.gpu.batch import Batch, lay_out, pack, pad, unpack
from splitserve.engine.gpu.ops import TritonOps, sample
from splitserve.engine.gpu.tiles import GpuLimits, tiling_for
from splitserve.engine.model import Model, kv_memory
from splitserve.engine.runner import Chunk

# A batch is padded to the next of these. Beyond them, launches hide behind the GPU's work.
_GRAPH_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32))
_GRAPH_INPUTS = 1 << 21  # int32s, nearly all for block tables

_Results = tuple[Tensor, Tensor]  # logits and tokens of the rows that sample


class GpuRunner:
    """With `TRITON_INTERPRET=1` it also runs on a CPU, padded alike but without graphs."""

    def __init__(self, model: Model, num_blocks: int, block_size: int, max_batch_size: int) -> None:
        self._model, self._block_size = model, block_size
        self.pool = model.new_pool(num_blocks, block_size)
        self.kv = kv_memory(self.pool)
        self.weights_digest = model.digest
        self._tiling = tiling_for(model.config, self.pool.dtype, GpuLimits.of(self.pool.device))
        self._sizes = _GRAPH_SIZES[: bisect_left(_GRAPH_SIZES, max_batch_size) + 1]
        # All graphs read and write these, and share one pool for what lies between.
        self._inputs = self.pool.new_zeros(_GRAPH_INPUTS, dtype=torch.int32)
        self._logits = self.pool.new_empty((self._sizes[-1], model.config.vocab_size))
        memory = torch.cuda.graph_pool_handle() if self.pool.is_cuda else None
        self._graphs = {size: self._capture(size, memory) for size in reversed(self._sizes)}

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        if not chunks:
            return []
        logits, sampled = self._step(chunks)
        tokens: list[int] = sampled.tolist()
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
            # The sampling kernel has temperature, top-k and top-p only.
            if chunk.sampling and (chunk.sampling.processor or chunk.sampling.min_p):
                on_host, position = logits[row].float().cpu(), chunk.start + len(chunk.token_ids)
                tokens[row] = sampler.sample(on_host.numpy(), chunk.sampling, position)
        if self.pool.is_cuda:
            torch.cuda.current_stream().synchronize()  # another process is about to read the KV
        return tokens

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the chunks' KV. Returns [chunks that sample, vocabulary]."""
        return self._step(chunks)[0].to(torch.float32, copy=True)

    def _step(self, chunks: Sequence[Chunk]) -> _Results:
        batch = lay_out(chunks, self._block_size, self._tiling)
        # The kernels turn these into addresses unchecked.
        tables, token_ids, num_rows = batch.tables, batch.token_ids, len(batch.token_ids)
        assert min(tables) >= 0 and max(tables) < self.kv.num_blocks, "no such block"
        assert min(token_ids) >= 0 and max(token_ids) < len(self._model.head), "no such token"
        fits_graph = num_rows <= self._sizes[-1] and len(tables) <= _GRAPH_INPUTS - (1 << 16)
        if fits_graph and num_rows == len(batch.sampled_rows):
            size = self._sizes[bisect_left(self._sizes, num_rows)]
            self._stage(batch, size)
            logits, tokens = self._graphs[size]()
            return logits[:num_rows], tokens[:num_rows]
        return self._compute(unpack(pack(batch).to(self.pool.device), batch), None)

    def _stage(self, batch: Batch[list[int]], size: int) -> None:
        pad(batch, size, self._tiling)
        packed = pack(batch)
        self._inputs[: len(packed)].copy_(packed)

    @torch.no_grad()
    def _compute(self, batch: Batch[Tensor], logits: Tensor | None) -> _Results:
        ops = TritonOps(self._model, self.pool, self._tiling, batch)
        samples_all = len(batch.sampled_rows) == len(batch.token_ids)
        sampled_rows = None if samples_all else batch.sampled_rows
        hidden = self._model.forward(ops, batch.token_ids, sampled_rows)
        logits = torch.mm(hidden, self._model.head.T, out=logits)
        return logits, sample(logits, batch.options)

    def _capture(
        self, size: int, memory: "torch.cuda._POOL_HANDLE | None"
    ) -> Callable[[], _Results]:
        batch = lay_out([], self._block_size, self._tiling)
        self._stage(batch, size)
        compute = partial(self._compute, unpack(self._inputs, batch), self._logits[:size])
        if memory is None:
            return compute
        compute()  # compiles the kernels, and lets cuBLAS set itself up
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory):
            results = compute()

        def replay() -> _Results:
            graph.replay()
            return results

        return replay
