"""The model's operations as launches of Triton kernels. Matrix products are cuBLAS's."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from splitserve.engine.gpu.batch import DECODE_FIELDS, SPAN_FIELDS, Batch
from splitserve.engine.gpu.kernels import attention, rowwise, sampling
from splitserve.engine.gpu.tiles import Tile, Tiling, power_of_two
from splitserve.engine.model import Layer, Model

_SWIGLU_TILE = 1024
_MERGED_SPANS = 16
_SAMPLING_TILE = 8192


class TritonOps:
    """Launches depend only on the batch's sizes and never wait, so a graph can replay them."""

    def __init__(self, model: Model, pool: Tensor, tiling: Tiling, batch: Batch[Tensor]) -> None:
        config = self._config = model.config
        self.dtype = pool.dtype
        self._pool, self._tiling, self._batch = pool, tiling, batch
        self._rotations = model.rotations(batch.positions)
        self._kv_shape = {
            "NUM_KV_HEADS": config.num_kv_heads,
            "GROUP": config.num_attention_heads // config.num_kv_heads,
            "HEAD_SIZE": config.head_size,
            "BLOCK_SIZE": pool.shape[-2],
            "BLOCK_STRIDE": pool.stride(0),
        }
        heads = (len(batch.decode_spans) // SPAN_FIELDS, config.num_attention_heads)
        self._partials = pool.new_empty((*heads, config.head_size), dtype=torch.float32)
        self._log_totals = pool.new_empty(heads, dtype=torch.float32)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(hidden, weight, bias)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        num_rows, width = residual.shape
        normed, padded = torch.empty_like(residual), power_of_two(width)
        rowwise.add_and_norm[num_rows,](
            residual,
            update,
            weight,
            normed,
            self._config.rms_norm_eps,
            width,
            padded,
            num_warps=min(max(padded // 512, 1), 16),
        )
        return normed

    def swiglu(self, gate_up: Tensor) -> Tensor:
        num_rows, width = gate_up.shape[0], self._config.intermediate_size
        gated = gate_up.new_empty((num_rows, width))
        rowwise.swiglu[num_rows * -(-width // _SWIGLU_TILE),](gate_up, gated, width, _SWIGLU_TILE)
        return gated

    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        config, batch, tiling = self._config, self._batch, self._tiling
        num_rows, num_heads = qkv.shape[0], config.num_attention_heads
        kv = self._pool[0, layer.index]
        rowwise.rotate_and_store[num_rows,](
            qkv,
            kv,
            batch.slots,
            *self._rotations,
            *((None, None) if layer.qk_norm is None else layer.qk_norm),
            config.rms_norm_eps,
            **self._kv_shape,
            PADDED_HEADS=power_of_two(num_heads),
            PADDED_KV_HEADS=power_of_two(config.num_kv_heads),
            PADDED_HALF=power_of_two(config.head_size // 2),
        )

        def launch(spans: Tensor, tile: Tile, results: Tensor, log_totals: Tensor | None) -> None:
            attention.attend[spans.shape[0] // SPAN_FIELDS * config.num_kv_heads,](
                qkv,
                kv,
                batch.tables,
                spans,
                results,
                log_totals,
                **self._kv_shape,
                WINDOW=layer.window,
                PADDED_HEAD_SIZE=tiling.padded_head_size,
                TILE_ROWS=tile.rows,
                TILE_KEYS=tile.keys,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
            )

        attended = qkv.new_empty((num_rows, num_heads * config.head_size))
        if batch.prefill_spans.numel():
            launch(batch.prefill_spans, tiling.prefill, attended, None)
        if batch.decodes.numel():
            launch(batch.decode_spans, tiling.decode, self._partials, self._log_totals)
            attention.merge[batch.decodes.shape[0] // DECODE_FIELDS * num_heads,](
                self._partials,
                self._log_totals,
                batch.decodes,
                attended,
                num_heads,
                config.head_size,
                tiling.padded_head_size,
                _MERGED_SPANS,
                num_warps=1,
            )
        return attended


def sample(logits: Tensor, options: Tensor) -> Tensor:
    """A token for each row of `logits`, by `Batch.options`."""
    num_rows, vocab_size = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    tile = min(power_of_two(vocab_size), _SAMPLING_TILE)
    sampling.sample[num_rows,](
        logits,
        options.view(torch.float32),
        tokens,
        vocab_size,
        tile,
        num_warps=max(tile // 512, 1),
    )
    return tokens
