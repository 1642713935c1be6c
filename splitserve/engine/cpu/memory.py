"""Zeroed, page-aligned memory that costs nothing until it is touched."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64


class Arena:
    """Arrays one after another, so that prefetching runs from one matrix on into the next."""

    def __init__(self, num_bytes: int) -> None:
        mapping = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # a kernel without huge pages is only slower
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(mapping, np.uint8)
        self._used = 0

    def take(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        start, num_bytes = self._used, int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._used += -(-num_bytes // _ALIGNMENT) * _ALIGNMENT
        return self._bytes[start : start + num_bytes].view(dtype).reshape(shape)


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)
