"""Rounds weights to int8 for activations that `kernels/hadamard.py` has rotated."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Activations are multiplied by Sylvester's matrix, whose square is 64 times the identity.
_FACTORS: list[NDArray[Any]] = [np.array([[1, 1], [1, -1]], np.float32) / 2] * 6
_INVERSE_HADAMARD = reduce(np.kron, _FACTORS)


def rotated_int8(weights: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Inputs are the last axis, and share one scale."""
    mixed = weights.astype(np.float32).reshape(-1, len(_INVERSE_HADAMARD)) @ _INVERSE_HADAMARD
    mixed = mixed.reshape(weights.shape)
    scales = np.abs(mixed).max(axis=-1, keepdims=True) / np.float32(127)
    return np.rint(mixed / np.where(scales, scales, 1)).astype(np.int8), scales
