"""Llama over a paged KV pool in plain torch: the path on CUDA, and the kernels' reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from splitserve.engine.checkpoint import EMBEDDING, FINAL_NORM, Checkpoint, read_bytes
from splitserve.engine.runner import Chunk, KvMemory
from splitserve.engine.sampler import sample
from splitserve.engine.tensor_files import StoredTensor

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Decodes attend in padded batches, whose gathered KV is held to about this many tokens.
_MAX_GATHERED_TOKENS = 1 << 16


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class _AttentionBatch:
    """Chunks with equally many tokens, their contexts padded to the longest."""

    rows: Tensor  # [chunks, tokens]
    blocks: Tensor  # [chunks, context]
    slots: Tensor  # [chunks, context]
    visible: Tensor  # [chunks, 1, tokens, context]


class TorchRunner:
    """Computes in fp32 on a CPU, and in the checkpoint's own type on CUDA."""

    def __init__(
        self, checkpoint: Checkpoint, num_blocks: int, block_size: int, device: torch.device
    ) -> None:
        self._config = config = checkpoint.config
        self._block_size = block_size
        self._device = device
        is_cuda = device.type == "cuda"
        dtype = _DTYPES[checkpoint.head.dtype] if is_cuda else torch.float32

        def load(*parts: StoredTensor) -> Tensor:
            stored = [
                torch.frombuffer(read_bytes(part), dtype=_DTYPES[part.dtype]).view(part.shape)
                for part in parts
            ]
            return torch.cat([part.to(device, dtype) for part in stored])

        def load_layer(index: int) -> _Layer:
            def joined(*names: str) -> Tensor:
                return load(*(checkpoint.layer(index, name) for name in names))

            return _Layer(
                attention_norm=joined("input_layernorm"),
                qkv=joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                output=joined("self_attn.o_proj"),
                mlp_norm=joined("post_attention_layernorm"),
                gate_up=joined("mlp.gate_proj", "mlp.up_proj"),
                down=joined("mlp.down_proj"),
            )

        self._embedding = load(checkpoint.tensors[EMBEDDING])
        is_tied = checkpoint.head is checkpoint.tensors[EMBEDDING]
        self._head = self._embedding if is_tied else load(checkpoint.head)
        self._final_norm = load(checkpoint.tensors[FINAL_NORM])
        self._layers = [load_layer(index) for index in range(config.num_hidden_layers)]
        self._frequencies = torch.tensor(checkpoint.inverse_frequencies, device=device)
        self._pool = torch.empty(
            (num_blocks, len(self._layers), block_size, 2, config.num_kv_heads, config.head_size),
            dtype=dtype,
            device=device,
        )
        self.kv = KvMemory(
            address=self._pool.data_ptr(),
            num_blocks=num_blocks,
            block_bytes=self._pool[0].nbytes,
            dtype=str(dtype).removeprefix("torch."),
            cuda_index=self._pool.device.index if is_cuda else None,
        )
        self.weights_digest = checkpoint.digest(f"torch {dtype}")

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        if not chunks:
            return []
        logits = self.logits(chunks)
        tokens: list[int] = logits.argmax(-1).tolist()
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
            if chunk.sampling and chunk.sampling.temperature:
                position = chunk.start + len(chunk.token_ids)
                tokens[row] = sample(logits[row].cpu().numpy(), chunk.sampling, position)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # another process is about to read the KV
        return tokens

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the chunks' KV. Returns [chunks that sample, vocabulary]."""
        config, size = self._config, self._block_size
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
        positions, blocks = self._indices(places).unbind(1)
        slots = positions % size
        batches = self._attention_batches(chunks, first_rows)
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(self._pool.dtype), angles.sin().to(self._pool.dtype)

        heads = (config.num_attention_heads, config.num_kv_heads, config.num_kv_heads)
        hidden = self._embedding[self._indices(token_ids)]  # [rows, width]
        for index, layer in enumerate(self._layers):
            qkv = linear(self._norm(hidden, layer.attention_norm), layer.qkv)
            query, key, value = qkv.view(len(qkv), -1, config.head_size).split_with_sizes(heads, 1)
            pool = self._pool[:, index]
            pool[blocks, slots] = torch.stack((_rotate(key, cos, sin), value), dim=1)
            attended = _attend(_rotate(query, cos, sin), pool, batches)
            hidden = hidden + linear(attended.flatten(1), layer.output)
            gate, up = linear(self._norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, dim=1)
            hidden = hidden + linear(silu(gate) * up, layer.down)
        hidden = self._norm(hidden[self._indices(sampled_rows)], self._final_norm)
        return linear(hidden, self._head).float()

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        wide = hidden.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.rms_norm_eps)
        return weight * (wide * scale).to(hidden.dtype)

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
        return _AttentionBatch(
            rows=self._indices(first_rows)[:, None] + offsets,
            blocks=tables.gather(1, gathered // size),
            slots=gathered % size,
            visible=context <= positions[:, None, :, None],
        )


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def _attend(query: Tensor, pool: Tensor, batches: list[_AttentionBatch]) -> Tensor:
    """query: [rows, heads, head size]; pool: [blocks, block size, 2, KV heads, head size]."""
    attended = torch.empty_like(query)
    for batch in batches:
        key, value = pool[batch.blocks, batch.slots].permute(2, 0, 3, 1, 4)
        attended[batch.rows] = scaled_dot_product_attention(
            query[batch.rows].transpose(1, 2), key, value, batch.visible, enable_gqa=True
        ).transpose(1, 2)
    return attended
