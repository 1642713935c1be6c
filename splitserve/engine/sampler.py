"""Choosing a token from logits. The only randomness is a hash of the seed and the position."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.runner import Sampling


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """The token at `position`. The order is processor, temperature, top-k, top-p, min-p."""
    if sampling.processor is None:
        return _choose(logits, sampling, position)
    token = _choose(sampling.processor.process(logits, position), sampling, position)
    sampling.processor.record(logits, position, token)
    return token


def _choose(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    best = int(logits.argmax())
    if sampling.temperature == 0 or not np.isfinite(logits[best]):
        return best
    tokens = None  # the candidates in order of id, when they are not the whole vocabulary
    if sampling.top_k is not None and 0 < sampling.top_k < len(logits):
        tokens = largest(logits, sampling.top_k)
        logits = logits[tokens]
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    if sampling.top_p < 1:
        mass = np.sort(weights)[::-1].cumsum()
        nucleus = largest(logits, int(mass.searchsorted(sampling.top_p * mass[-1])) + 1)
        tokens = nucleus if tokens is None else tokens[nucleus]
        weights = weights[nucleus]
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0  # the largest weight is 1
    mass = weights.cumsum()
    chosen = int(mass.searchsorted(uniform(sampling.seed, position) * mass[-1]))
    return chosen if tokens is None else int(tokens[chosen])


def largest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest, in order. Ties go to the lower index, as in greedy."""
    least = np.partition(logits, -count)[-count]
    kept = logits > least
    kept[np.flatnonzero(logits == least)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def uniform(seed: int, position: int) -> float:
    """In (0, 1], so that a token of zero weight is never chosen."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return ((int.from_bytes(digest, "little") >> 11) + 1) / (1 << 53)
