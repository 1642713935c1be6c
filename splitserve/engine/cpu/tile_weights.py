"""From a checkpoint's tensors to the panels that `kernels/amx/matmul.py` reads.

All matrices share 16 streams, one for each row of a tile, because an Intel core reads many streams
from memory half as fast again as one. A panel is 32 columns. For every 64 of its inputs, a chunk,
each stream has:

- int8: two cache lines, one for each tile of 16 columns.
- bf16: three lines for four tiles. A weight's high byte, its sign and most of its exponent,
  is nearly always one of 16. The first line holds 4-bit codes for those, and the others the low
  bytes. The few weights that have no code are listed apart, so nothing is lost.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.cpu.memory import Arena, address_of
from splitserve.engine.cpu.records import (
    CHUNK_INPUTS,
    STEP_BYTES,
    TILE_BYTES,
    TILE_PANEL_COLUMNS,
    TILE_ROW_BYTES,
    TILE_ROWS,
    Format,
    chunk_bytes,
)
from splitserve.engine.cpu.rotation import rotated_int8
from splitserve.engine.cpu.target import padded
from splitserve.engine.tensor_files import StoredTensor

_PANELS_AT_ONCE = 4  # few enough to be rearranged in cache
_NUM_CODES = 16

Bytes = NDArray[np.uint8]


class TileWeights:
    """Owns the packed matrices."""

    def __init__(self, matrices: Sequence[Sequence[StoredTensor]], stored: Format) -> None:
        self._stored = stored
        # Streams start four lines apart within a page, so that a panel fills every set of L1.
        stride = -(-sum(map(self._stream_bytes, matrices)) // 4096) * 4096 + 256
        self._streams = Arena(TILE_ROWS * stride).take((TILE_ROWS, stride), np.uint8)
        self._used = 0
        self._side_tables: list[NDArray[Any]] = []

    def pack(self, parts: Sequence[StoredTensor], *, paired: bool) -> dict[str, int]:
        """Join [outputs, inputs] tensors along their outputs. If `paired`, two share every panel.

        Returns the fields of the `Op` that multiplies by them.
        """
        depth = padded(parts[0].shape[1])
        halves = [
            _padded(part.read()).reshape(-1, TILE_PANEL_COLUMNS // 2, depth) for part in parts
        ]
        joined = np.concatenate(halves, axis=int(paired)) if len(parts) > 1 else halves[0]
        panels = joined.reshape(-1, TILE_PANEL_COLUMNS, depth)
        start, self._used = self._used, self._used + self._stream_bytes(parts)
        streams = self._streams[:, start : self._used].reshape(TILE_ROWS, len(panels), -1)
        side_table = (_pack_int8 if self._stored is Format.INT8 else _pack_bf16)(panels, streams)
        self._side_tables.append(side_table)
        return {
            "width": len(panels) * TILE_PANEL_COLUMNS,
            "depth": depth,
            "weights": address_of(streams),
            "weights_stride": streams.strides[0],
            "side_table": address_of(side_table),
        }

    def _stream_bytes(self, parts: Sequence[StoredTensor]) -> int:
        num_panels = sum(padded(part.shape[0]) for part in parts) // TILE_PANEL_COLUMNS
        return num_panels * padded(parts[0].shape[1]) // CHUNK_INPUTS * chunk_bytes(self._stored)


def _padded(matrix: NDArray[Any]) -> NDArray[Any]:
    missing = [(0, padded(size) - size) for size in matrix.shape]
    return np.pad(matrix, missing) if np.any(missing) else matrix


def _groups(panels: NDArray[Any]) -> Iterator[slice]:
    return (slice(i, i + _PANELS_AT_ONCE) for i in range(0, len(panels), _PANELS_AT_ONCE))


def _pack_int8(panels: NDArray[Any], streams: Bytes) -> NDArray[np.float32]:
    """Returns each column's scale."""
    scales = np.empty((*panels.shape[:2], 1), np.float32)
    for some in _groups(panels):
        rounded, scales[some] = rotated_int8(panels[some])
        # [panels, columns, chunks, tile rows], where an item is four inputs of a column
        items = rounded.view(np.uint32).reshape(len(rounded), TILE_PANEL_COLUMNS, -1, TILE_ROWS)
        lines = items.transpose(3, 0, 2, 1).reshape(TILE_ROWS, len(rounded), -1)
        streams[:, some] = np.ascontiguousarray(lines).view(np.uint8)
    return scales


def _pack_bf16(panels: NDArray[Any], streams: Bytes) -> NDArray[np.int64]:
    """Returns the high byte of each code, four times over; for each panel, the index here of its
    first correction; and the corrections in order, each a byte's place in the tiles and its value.
    """
    sample = panels.view(np.uint16).ravel()[::61] >> 8
    usual = np.argsort(-np.bincount(sample, minlength=256))[:_NUM_CODES].astype(np.uint8)
    code_of = np.full(256, _NUM_CODES, np.uint8)
    code_of[usual] = np.arange(_NUM_CODES)
    num_chunks, found = panels.shape[2] // CHUNK_INPUTS, []
    for some in _groups(panels):
        # An item is two inputs of a column. Bytes are joined within each quarter of a line, so:
        # from [panels, tiles, quarters, columns, chunks, steps, tile rows]
        # to [tile rows, panels, chunks, steps, quarters, tiles, columns].
        items = panels[some].view(np.uint32).reshape(-1, 2, 4, 4, num_chunks, 2, TILE_ROWS)
        ordered = np.ascontiguousarray(items.transpose(6, 0, 4, 5, 2, 1, 3)).view(np.uint16)
        bits = ordered.reshape(TILE_ROWS, -1, 2, TILE_ROW_BYTES)
        high = (bits >> 8).astype(np.uint8)
        codes = code_of.take(high)
        lines = streams[:, some].reshape(TILE_ROWS, -1, 3, TILE_ROW_BYTES)
        lines[:, :, 0] = codes[:, :, 0] % _NUM_CODES + codes[:, :, 1] * _NUM_CODES
        lines[:, :, 1:] = bits.astype(np.uint8)

        rare = np.flatnonzero(codes == _NUM_CODES)
        row, panel, chunk, step, quarter, tile, value = np.unravel_index(rare, ordered.shape)
        step += 2 * ((some.start + panel) * num_chunks + chunk)
        place = step * STEP_BYTES + tile * TILE_BYTES + row * TILE_ROW_BYTES
        found.append((place + 16 * quarter + 2 * value + 1) << 8 | high.ravel()[rare])
    # The last place lies past every panel, which ends each search.
    panel_starts = np.arange(len(panels) + 1) * num_chunks * 2 * STEP_BYTES << 8
    corrections = np.sort(np.concatenate([*found, panel_starts[-1:]]))
    table = np.tile(usual, 4).view(np.int64)
    firsts = len(table) + len(panel_starts) + np.searchsorted(corrections, panel_starts)
    return np.concatenate((table, firsts, corrections))
