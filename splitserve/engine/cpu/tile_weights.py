"""From a checkpoint's tensors to the panels that `kernels/amx/matmul.py` reads."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.cpu.memory import Arena
from splitserve.engine.cpu.records import SCALES_BYTES, TILE_PANEL_COLUMNS, TILE_ROWS
from splitserve.engine.cpu.target import padded
from splitserve.engine.tensor_files import StoredTensor

_PANELS_AT_ONCE = 4  # few enough to be rearranged in cache
# Activations are multiplied by Sylvester's matrix, whose square is 64 times the identity.
_INVERSE_HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32) / 2] * 6)


def tile_bytes(parts: Sequence[StoredTensor], *, int8: bool) -> int:
    num_panels = sum(padded(part.shape[0]) for part in parts) // TILE_PANEL_COLUMNS
    column_bytes = padded(parts[0].shape[1]) * (1 if int8 else 2)
    return num_panels * (TILE_PANEL_COLUMNS * column_bytes + SCALES_BYTES)


def pack_tiles(
    parts: Sequence[StoredTensor], arena: Arena, *, int8: bool, paired: bool
) -> NDArray[np.uint32]:
    """Join [outputs, inputs] tensors along their outputs. If `paired`, two share every panel."""
    depth = padded(parts[0].shape[1])
    halves = [_padded(part.read()).reshape(-1, TILE_PANEL_COLUMNS // 2, depth) for part in parts]
    joined = np.concatenate(halves, axis=int(paired)) if len(parts) > 1 else halves[0]
    panels = joined.reshape(-1, TILE_PANEL_COLUMNS, depth)
    packed = arena.take((tile_bytes(parts, int8=int8) // 4,), np.uint32).reshape(len(panels), -1)
    tiles, scales = np.hsplit(packed, [-TILE_PANEL_COLUMNS])
    for first in range(0, len(panels), _PANELS_AT_ONCE):
        some = slice(first, first + _PANELS_AT_ONCE)
        weights, scales.view(np.float32)[some] = (
            _rounded(panels[some]) if int8 else (panels[some], 1)
        )
        # To [panels, steps, 2 tiles, rows, columns]. An item is 4 bytes of a column's inputs.
        items = weights.view(np.uint32).reshape(len(weights), 2, 16, -1, TILE_ROWS)
        tiles[some] = items.transpose(0, 3, 1, 4, 2).reshape(len(weights), -1)
    return packed


def _padded(matrix: NDArray[Any]) -> NDArray[Any]:
    missing = [(0, padded(size) - size) for size in matrix.shape]
    return np.pad(matrix, missing) if np.any(missing) else matrix


def _rounded(panels: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    mixed = (panels.astype(np.float32).reshape(-1, 64) @ _INVERSE_HADAMARD).reshape(panels.shape)
    scales = np.abs(mixed).max(axis=-1) / np.float32(127)
    return np.rint(mixed / np.where(scales, scales, 1)[..., None]).astype(np.int8), scales
