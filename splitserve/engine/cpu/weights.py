"""From a checkpoint's tensors to the panels that `matmul` reads, a few rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.cpu.memory import Arena
from splitserve.engine.cpu.records import WEIGHT_BYTES, Format
from splitserve.engine.cpu.target import LANES, PANEL_COLUMNS, WIDENS_FP16, padded
from splitserve.engine.tensor_files import StoredTensor

_PACKED_TYPES = (np.uint16, np.float16, np.float32, np.int8)  # by format
_ROWS_AT_ONCE = 256
_BF16_ORDER = np.arange(PANEL_COLUMNS).reshape(2, LANES).T.ravel()


@dataclass(frozen=True)
class Matrix:
    format: Format
    panels: NDArray[Any]  # [width / PANEL_COLUMNS, depth, PANEL_COLUMNS]
    scales: NDArray[np.float32]  # [width], for int8


def packed_bytes(parts: Sequence[StoredTensor], *, int8: bool) -> int:
    width = sum(padded(part.shape[0]) for part in parts)
    return width * padded(parts[0].shape[1]) * WEIGHT_BYTES[_format_of(parts, int8)]


def pack(parts: Sequence[StoredTensor], arena: Arena, *, int8: bool) -> Matrix:
    """Join [outputs, inputs] tensors along their outputs, each padded on its own."""
    stored = _format_of(parts, int8)
    width, depth = sum(padded(part.shape[0]) for part in parts), parts[0].shape[1]
    shape = (width // PANEL_COLUMNS, padded(depth), PANEL_COLUMNS)
    panels = arena.take(shape, _PACKED_TYPES[stored])
    scales = np.zeros(width if int8 else 0, np.float32)
    start = 0
    for part in parts:
        whole = part.read()
        for first in range(0, len(whole), _ROWS_AT_ONCE):
            rows = whole[first : first + _ROWS_AT_ONCE]
            column = start + first
            if stored is Format.INT8:
                rows, scales[column : column + len(rows)] = _quantize(rows.astype(np.float32))
            elif stored is Format.FP32:
                rows = rows.astype(np.float32)
            if missing := -len(rows) % PANEL_COLUMNS:
                rows = np.pad(rows, ((0, missing), (0, 0)))
            grouped = rows.reshape(-1, PANEL_COLUMNS, depth)
            if stored is Format.BF16:
                grouped = grouped.view(np.uint16).take(_BF16_ORDER, axis=1)
            panels[column // PANEL_COLUMNS :][: len(grouped), :depth] = grouped.transpose(0, 2, 1)
        start += padded(part.shape[0])
    return Matrix(stored, panels, scales)


def _format_of(parts: Sequence[StoredTensor], int8: bool) -> Format:
    if int8:
        return Format.INT8
    dtypes = {part.dtype for part in parts}
    if dtypes == {"BF16"}:
        return Format.BF16
    return Format.FP16 if dtypes == {"F16"} and WIDENS_FP16 else Format.FP32


def _quantize(rows: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = np.abs(rows).max(axis=1) / np.float32(127)
    return np.rint(rows / np.where(scales, scales, 1)[:, None]).astype(np.int8), scales
