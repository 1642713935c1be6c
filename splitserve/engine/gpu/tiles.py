"""The shapes that attention runs in, for a model and a GPU. Tuned on an H100."""

from typing import Any, NamedTuple

import torch

from splitserve.config.model_config import ModelConfig
from splitserve.errors import BadInput

_SMALLEST_DOT = 16  # of each side of a product in Triton


class GpuLimits(NamedTuple):
    num_multiprocessors: int
    shared_bytes: int  # that one program may use

    @staticmethod
    def of(device: torch.device) -> "GpuLimits":
        if device.type != "cuda":  # Triton's interpreter, for which few programs are quickest
            return GpuLimits(2, 99 * 1024)
        gpu: Any = torch.cuda.get_device_properties(device)  # its stub lacks the second field
        return GpuLimits(gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


class Tile(NamedTuple):
    rows: int  # pairs of token and query head
    keys: int
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    prefill: Tile
    decode: Tile
    span_tokens: int  # of a prompt, in one span
    num_decode_spans: int  # enough to fill the GPU; a step has at most one more for each decode
    padded_head_size: int


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def tiling_for(config: ModelConfig, dtype: torch.dtype, limits: GpuLimits) -> Tiling:
    group = config.num_attention_heads // config.num_kv_heads
    padded_head_size = max(power_of_two(config.head_size), _SMALLEST_DOT)
    fewest_rows = max(power_of_two(group), _SMALLEST_DOT)

    def fitted(tile: Tile) -> Tile:
        """Shrink a tile until its queries, weights, keys and values fit shared memory."""
        tile = tile._replace(rows=max(tile.rows, fewest_rows))
        while True:
            heads = tile.rows + 2 * tile.keys * tile.num_stages
            num_values = heads * padded_head_size + tile.rows * tile.keys
            if num_values * dtype.itemsize <= limits.shared_bytes:
                return tile
            if tile.rows > max(tile.keys, fewest_rows):
                tile = tile._replace(rows=tile.rows // 2)
            elif tile.keys > _SMALLEST_DOT:
                tile = tile._replace(keys=tile.keys // 2)
            elif tile.num_stages > 1:
                tile = tile._replace(num_stages=tile.num_stages - 1)
            else:
                raise BadInput(
                    f"{group} query heads of size {config.head_size} for each KV head "
                    "do not fit this GPU's shared memory"
                )

    # fp32 products run without tensor cores, and large tiles of them take minutes to compile.
    prefill = fitted(Tile(128, 64, 4, 3) if dtype.itemsize == 2 else Tile(32, 32, 4, 2))
    decode = fitted(Tile(16, 64, 4, 3))
    num_decode_spans = -(-4 * limits.num_multiprocessors // config.num_kv_heads)
    return Tiling(prefill, decode, prefill.rows // group, num_decode_spans, padded_head_size)
