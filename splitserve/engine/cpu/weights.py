"""From a checkpoint's tensors to the panels that `matmul` reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.records import (
    CODED_HEADER_BYTES,
    GROUP_INPUTS,
    NUM_CODES,
    WEIGHT_OFFSET,
    Format,
    column_bytes,
)
from splitserve.engine.cpu.rotation import rotated_int8
from splitserve.engine.cpu.target import LANES, LOOKS_UP_BYTES, PANEL_COLUMNS, WIDENS_FP16, padded
from splitserve.engine.tensor_files import StoredTensor

_ROWS_AT_ONCE = 256  # few enough to be rearranged in cache
_BF16_ORDER = np.arange(PANEL_COLUMNS).reshape(2, LANES).T.ravel()


def packed_bytes(parts: Sequence[StoredTensor], stored: Format) -> int:
    width = sum(padded(part.shape[0]) for part in parts)
    return width * column_bytes(stored, padded(parts[0].shape[1]))


def pack(parts: Sequence[StoredTensor], stored: Format, arena: Arena) -> list[NDArray[Any]]:
    """Join [outputs, inputs] tensors along their outputs, each padded on its own.

    Returns the panels, and then the arrays that they point to.
    """
    depth = parts[0].shape[1]
    packed = arena.take((packed_bytes(parts, stored),), np.uint8)
    start, arrays = 0, [packed]
    for part in parts:
        whole = part.read()
        for first in range(0, len(whole), _ROWS_AT_ONCE):
            rows = whole[first : first + _ROWS_AT_ONCE]
            if rows.shape != (shape := (padded(len(rows)), padded(depth))):
                rows = np.pad(rows, ((0, shape[0] - len(rows)), (0, shape[1] - depth)))
            lines = _lines(rows.reshape(-1, PANEL_COLUMNS, shape[1]), stored)
            if stored is Format.CODED_BF16:
                lines, corrections = _coded(lines)
                arrays.append(corrections)
            packed[start : start + lines.nbytes].view(lines.dtype).reshape(lines.shape)[:] = lines
            start += lines.nbytes
    return arrays


def exact_format(parts: Sequence[StoredTensor]) -> Format:
    dtypes = {part.dtype for part in parts}
    if dtypes == {"BF16"}:
        return Format.CODED_BF16 if LOOKS_UP_BYTES else Format.BF16
    return Format.FP16 if dtypes == {"F16"} and WIDENS_FP16 else Format.FP32


def _lines(panels: NDArray[Any], stored: Format) -> NDArray[Any]:
    """From [panels, columns, inputs] to the order in which a tile reads them."""
    if stored is Format.INT8:
        return _int8_lines(panels.astype(np.float32))
    if stored is Format.ROTATED_INT8:
        return _rotated_lines(panels)
    if stored in (Format.BF16, Format.CODED_BF16):
        panels = panels.view(np.uint16).take(_BF16_ORDER, axis=1)
    elif stored is Format.FP32:
        panels = panels.astype(np.float32, copy=False)
    return panels.transpose(0, 2, 1)


def _coded(lines: NDArray[np.uint16]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """From [panels, inputs, columns] to panels in 12 bits, and their corrections."""
    num_panels, header = len(lines), CODED_HEADER_BYTES * PANEL_COLUMNS
    # [panels, pairs of inputs, a vector's bytes], in which the two inputs alternate by 8
    eights = np.ascontiguousarray(lines).view("V16").reshape(num_panels, -1, 2, PANEL_COLUMNS // 8)
    bits = np.ascontiguousarray(eights.swapaxes(2, 3)).view(np.uint16)
    bits = bits.reshape(num_panels, -1, 2 * PANEL_COLUMNS)
    high = (bits >> 8).astype(np.uint8)
    usual = np.argsort(-np.bincount(high.ravel()[::7], minlength=256))[:NUM_CODES]
    code_of = np.full(256, NUM_CODES, np.uint8)
    code_of[usual] = np.arange(NUM_CODES)
    codes = np.frombuffer(high.tobytes().translate(code_of.tobytes()), np.uint8).reshape(high.shape)

    panels = np.zeros((num_panels, header + bits[0].size * 3 // 2), np.uint8)
    turns = panels[:, header:].reshape(num_panels, -1, 3 * PANEL_COLUMNS)
    front, back = np.split(codes, 2, axis=2)
    turns[..., : 2 * PANEL_COLUMNS] = bits.astype(np.uint8)
    turns[..., 2 * PANEL_COLUMNS :] = (front & NUM_CODES - 1) + back * NUM_CODES

    rare = np.flatnonzero(codes.ravel() == NUM_CODES)
    panel, pair, lane = np.unravel_index(rare, bits.shape)
    found = np.stack((pair, high.ravel()[rare].astype(np.int64) << 8 | lane), axis=1)
    # Each panel's list ends with a pair that no tile reaches.
    ends = np.searchsorted(panel, np.arange(num_panels), "right")
    corrections = np.insert(found, ends, -1, axis=0)
    firsts = np.concatenate(([0], ends[:-1])) + np.arange(num_panels)
    panels[:, :NUM_CODES] = usual
    addresses = address_of(corrections) + firsts * corrections.strides[0]
    panels[:, NUM_CODES : NUM_CODES + 8] = addresses[:, None].view(np.uint8)
    return panels, corrections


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
