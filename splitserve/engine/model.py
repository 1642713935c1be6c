"""The model in torch, written once. Plain torch and the Triton kernels each supply its `Ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from splitserve.config.model_config import ModelConfig
from splitserve.engine.architecture import (
    EMBEDDING,
    FINAL_NORM,
    GATE_UP,
    HEAD,
    QK_NORMS,
    QKV,
    architecture_of,
    in_layer,
    windows,
)
from splitserve.engine.rope import inverse_frequencies
from splitserve.engine.runner import KvMemory

if TYPE_CHECKING:
    from splitserve.engine.checkpoint import Checkpoint

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Layer:
    index: int
    window: int | None
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_norm: Tensor | None  # [2, head size]: for queries, then keys
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Ops(Protocol):
    """The operations of one step, which knows each row's position and blocks."""

    dtype: torch.dtype

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        """Apply RoPE, write keys and values to the pool, and attend. May overwrite `qkv`."""

    def swiglu(self, gate_up: Tensor) -> Tensor: ...


class Model:
    """Weights on one device, in one type. `read` gives them by their names in a checkpoint."""

    def __init__(
        self, config: ModelConfig, read: Callable[[str], Tensor], *, is_tied: bool, digest: str
    ) -> None:
        self.config, self.digest = config, digest
        self.embedding = read(EMBEDDING)
        self.head = self.embedding if is_tied else read(HEAD)
        self.final_norm = read(FINAL_NORM)
        self.layers = [
            _read_layer(config, read, index, window) for index, window in enumerate(windows(config))
        ]
        self._frequencies = torch.tensor(inverse_frequencies(config), device=self.head.device)

    def forward(self, ops: Ops, token_ids: Tensor, sampled_rows: Tensor | None) -> Tensor:
        """What `head` turns into logits: [sampled rows, width]. None samples every row."""
        update = self.embedding.index_select(0, token_ids)  # [rows, width]
        residual = torch.zeros_like(update, dtype=ops.dtype)
        for layer in self.layers:
            hidden = ops.add_and_norm(residual, update, layer.attention_norm)
            attended = ops.attend(layer, ops.linear(hidden, layer.qkv, layer.qkv_bias))
            hidden = ops.add_and_norm(residual, ops.linear(attended, layer.output), layer.mlp_norm)
            update = ops.linear(ops.swiglu(ops.linear(hidden, layer.gate_up)), layer.down)
        if sampled_rows is not None:
            residual, update = (rows.index_select(0, sampled_rows) for rows in (residual, update))
        return ops.add_and_norm(residual, update, self.final_norm)

    def rotations(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines in fp32: [rows, head size / 2] each."""
        angles = positions[:, None] * self._frequencies
        return angles.cos(), angles.sin()

    def new_pool(
        self, num_blocks: int, block_size: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[blocks, layers, keys then values, KV heads, block size, head size], uninitialised.

        A block is contiguous across layers, so that a hand-off takes one descriptor for it.
        """
        config = self.config
        block = (len(self.layers), 2, config.num_kv_heads, block_size, config.head_size)
        return self.head.new_empty((num_blocks, *block), dtype=dtype)


def load_model(checkpoint: "Checkpoint", device: torch.device, dtype: torch.dtype) -> Model:
    def read(name: str) -> Tensor:
        stored = checkpoint.tensors[name]
        content = torch.from_numpy(stored.read().view("uint8"))  # torch takes no numpy bfloat16
        return content.view(_DTYPES[stored.dtype]).to(device, dtype)

    digest = checkpoint.digest(f"torch {dtype}")
    return Model(checkpoint.config, read, is_tied=HEAD not in checkpoint.tensors, digest=digest)


def kv_memory(pool: Tensor) -> KvMemory:
    return KvMemory(
        address=pool.data_ptr(),
        num_blocks=len(pool),
        block_bytes=pool[0].nbytes,
        dtype=str(pool.dtype).removeprefix("torch."),
        cuda_index=pool.device.index if pool.is_cuda else None,
    )


def _read_layer(
    config: ModelConfig, read: Callable[[str], Tensor], index: int, window: int | None
) -> Layer:
    def joined(parts: Sequence[str], kind: str = "weight") -> Tensor:
        return torch.cat([read(in_layer(index, part, kind)) for part in parts])

    architecture = architecture_of(config)
    return Layer(
        index=index,
        window=window,
        attention_norm=joined(["input_layernorm"]),
        qkv=joined(QKV),
        qkv_bias=joined(QKV, "bias") if architecture.has_qkv_bias else None,
        qk_norm=joined(QK_NORMS).view(2, -1) if architecture.has_qk_norm else None,
        output=joined(["self_attn.o_proj"]),
        mlp_norm=joined(["post_attention_layernorm"]),
        gate_up=joined(GATE_UP),
        down=joined(["mlp.down_proj"]),
    )
