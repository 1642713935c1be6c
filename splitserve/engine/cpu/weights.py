"""From a checkpoint's tensors to the panels that `matmul` reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.cpu.memory import Arena
from splitserve.engine.cpu.records import GROUP_INPUTS, WEIGHT_OFFSET, Format, column_bytes
from splitserve.engine.cpu.rotation import rotated_int8
from splitserve.engine.cpu.target import LANES, PANEL_COLUMNS, WIDENS_FP16, padded
from splitserve.engine.tensor_files import StoredTensor

_ROWS_AT_ONCE = 256  # few enough to be rearranged in cache
_BF16_ORDER = np.arange(PANEL_COLUMNS).reshape(2, LANES).T.ravel()


def packed_bytes(parts: Sequence[StoredTensor], stored: Format) -> int:
    width = sum(padded(part.shape[0]) for part in parts)
    return width * column_bytes(stored, padded(parts[0].shape[1]))


def pack(parts: Sequence[StoredTensor], stored: Format, arena: Arena) -> NDArray[np.uint8]:
    """Join [outputs, inputs] tensors along their outputs, each padded on its own."""
    depth = parts[0].shape[1]
    packed = arena.take((packed_bytes(parts, stored),), np.uint8)
    start = 0
    for part in parts:
        whole = part.read()
        for first in range(0, len(whole), _ROWS_AT_ONCE):
            rows = whole[first : first + _ROWS_AT_ONCE]
            if rows.shape != (shape := (padded(len(rows)), padded(depth))):
                rows = np.pad(rows, ((0, shape[0] - len(rows)), (0, shape[1] - depth)))
            lines = _lines(rows.reshape(-1, PANEL_COLUMNS, shape[1]), stored)
            packed[start : start + lines.nbytes].view(lines.dtype).reshape(lines.shape)[:] = lines
            start += lines.nbytes
    return packed


def exact_format(parts: Sequence[StoredTensor]) -> Format:
    dtypes = {part.dtype for part in parts}
    if dtypes == {"BF16"}:
        return Format.BF16
    return Format.FP16 if dtypes == {"F16"} and WIDENS_FP16 else Format.FP32


def _lines(panels: NDArray[Any], stored: Format) -> NDArray[Any]:
    """From [panels, columns, inputs] to the order in which a tile reads them."""
    if stored is Format.INT8:
        return _int8_lines(panels.astype(np.float32))
    if stored is Format.ROTATED_INT8:
        return _rotated_lines(panels)
    if stored is Format.BF16:
        panels = panels.view(np.uint16).take(_BF16_ORDER, axis=1)
    elif stored is Format.FP32:
        panels = panels.astype(np.float32, copy=False)
    return panels.transpose(0, 2, 1)


def _int8_lines(panels: NDArray[np.float32]) -> NDArray[np.uint16]:
    """[panels, groups, a line for each pair of inputs and then one of scales, columns]"""
    groups = panels.reshape(*panels.shape[:2], -1, GROUP_INPUTS)
    exact_scales = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127)
    # Rounded up to bf16 first, so that no weight is clipped and the scale adds no error.
    scale_bits = (exact_scales.view(np.uint32) + 0xFFFF) >> 16
    scales = (scale_bits << 16).view(np.float32)
    pairs = np.rint(groups / np.where(scales, scales, 1)).astype(np.int8).view(np.uint16)
    lines = np.concatenate((pairs, scale_bits.take(_BF16_ORDER, axis=1).astype(np.uint16)), axis=-1)
    return lines.transpose(0, 2, 3, 1)


def _rotated_lines(panels: NDArray[Any]) -> NDArray[np.uint32]:
    """[panels, a line for every four inputs and then one of scales, columns]"""
    rounded, scales = rotated_int8(panels)
    fours = (rounded.view(np.uint8) + WEIGHT_OFFSET).view(np.uint32)
    return np.concatenate((fours, scales.view(np.uint32)), axis=-1).transpose(0, 2, 1)
