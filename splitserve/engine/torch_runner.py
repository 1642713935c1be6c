"""The model over a paged KV pool in plain torch: the reference for every kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from splitserve.engine.model import Layer, Model, kv_memory
from splitserve.engine.runner import Chunk
from splitserve.engine.sampler import sample

# Decodes attend in padded batches, whose gathered KV is held to about this many tokens.
_MAX_GATHERED_TOKENS = 1 << 16


class TorchRunner:
    """Computes in `dtype`, which is by default that of the weights and may be wider."""

    def __init__(
        self, model: Model, num_blocks: int, block_size: int, dtype: torch.dtype | None = None
    ) -> None:
        self._model = model
        self.pool = model.new_pool(num_blocks, block_size, dtype)
        self.kv = kv_memory(self.pool)
        self.weights_digest = model.digest

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        if not chunks:
            return []
        logits = self.logits(chunks)
        tokens: list[int] = logits.argmax(-1).tolist()
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
            if chunk.sampling and not chunk.sampling.is_argmax:
                position = chunk.start + len(chunk.token_ids)
                tokens[row] = sample(logits[row].cpu().numpy(), chunk.sampling, position)
        if self.pool.is_cuda:
            torch.cuda.synchronize(self.pool.device)  # another process is about to read the KV
        return tokens

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the chunks' KV. Returns [chunks that sample, vocabulary]."""
        ops = _TorchOps(self._model, self.pool, chunks)
        hidden = self._model.forward(ops, ops.token_ids, ops.sampled_rows)
        return ops.linear(hidden, self._model.head).float()


@dataclass(frozen=True)
class _AttentionBatch:
    """Chunks with equally many tokens, their contexts padded to the longest."""

    rows: Tensor  # [chunks, tokens]
    blocks: Tensor  # [chunks, context]
    slots: Tensor  # [chunks, context]
    visible: dict[int | None, Tensor]  # by window: [chunks, 1, tokens, context]


class _TorchOps:
    def __init__(self, model: Model, pool: Tensor, chunks: Sequence[Chunk]) -> None:
        self.dtype = pool.dtype
        self._config, self._pool, self._device = model.config, pool, pool.device
        self._block_size = size = pool.shape[-2]
        self._windows = {layer.window for layer in model.layers}
        token_ids: list[int] = []
        places: list[tuple[int, int]] = []
        first_rows, sampled_rows = [], []
        for chunk in chunks:
            first_rows.append(len(token_ids))
            token_ids += chunk.token_ids
            span = range(chunk.start, chunk.start + len(chunk.token_ids))
            places += [(position, chunk.blocks[position // size]) for position in span]
            if chunk.sampling:
                sampled_rows.append(len(token_ids) - 1)
        self.token_ids, self.sampled_rows = self._indices(token_ids), self._indices(sampled_rows)
        positions, self._blocks = self._indices(places).unbind(1)
        self._slots = positions % size
        self._batches = self._attention_batches(chunks, first_rows)
        self._cos, self._sin = (part[:, None].to(self.dtype) for part in model.rotations(positions))

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(hidden, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        return self._norm(residual.add_(update), weight)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return silu(gate) * up

    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        config, pool = self._config, self._pool[:, layer.index]
        heads = (config.num_attention_heads, config.num_kv_heads, config.num_kv_heads)
        query, key, value = qkv.view(len(qkv), -1, config.head_size).split_with_sizes(heads, 1)
        if layer.qk_norm is not None:
            query, key = self._norm(query, layer.qk_norm[0]), self._norm(key, layer.qk_norm[1])
        query = self._rotate(query)
        pool[self._blocks, :, :, self._slots] = torch.stack((self._rotate(key), value), dim=1)
        attended = torch.empty_like(query)
        for batch in self._batches:
            keys, values = pool[batch.blocks, :, :, batch.slots].permute(2, 0, 3, 1, 4)
            queries, visible = query[batch.rows].transpose(1, 2), batch.visible[layer.window]
            attended[batch.rows] = scaled_dot_product_attention(
                queries, keys, values, visible, enable_gqa=True
            ).transpose(1, 2)
        return attended.flatten(1)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        wide = hidden.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.rms_norm_eps)
        return weight * (wide * scale).to(hidden.dtype)

    def _rotate(self, heads: Tensor) -> Tensor:
        (first, second), cos, sin = heads.chunk(2, dim=-1), self._cos, self._sin
        return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)

    def _indices(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _attention_batches(
        self, chunks: Sequence[Chunk], first_rows: list[int]
    ) -> list[_AttentionBatch]:
        groups: list[list[int]] = []
        decodes: list[int] = []
        for index in sorted(range(len(chunks)), key=lambda index: chunks[index].start):
            if len(chunks[index].token_ids) > 1:
                groups.append([index])
            elif decodes and len(decodes) * chunks[index].start < _MAX_GATHERED_TOKENS:
                decodes.append(index)
            else:
                decodes = [index]
                groups.append(decodes)
        return [
            self._attention_batch([chunks[i] for i in group], [first_rows[i] for i in group])
            for group in groups
        ]

    def _attention_batch(self, chunks: list[Chunk], first_rows: list[int]) -> _AttentionBatch:
        count, size = len(chunks[0].token_ids), self._block_size
        offsets = torch.arange(count, device=self._device)
        positions = self._indices([chunk.start for chunk in chunks])[:, None] + offsets
        context = torch.arange(chunks[-1].start + count, device=self._device)
        # Padding repeats the last token: a mask would not hide a NaN left in an unused slot.
        gathered = torch.minimum(context, positions[:, -1:])
        longest = max(len(chunk.blocks) for chunk in chunks)
        tables = self._indices([c.blocks + [0] * (longest - len(c.blocks)) for c in chunks])
        distances = positions[:, None, :, None] - context
        return _AttentionBatch(
            rows=self._indices(first_rows)[:, None] + offsets,
            blocks=tables.gather(1, gathered // size),
            slots=gathered % size,
            visible={
                window: (distances >= 0) & (distances < (window or len(context)))
                for window in self._windows
            },
        )
