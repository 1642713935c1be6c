"""What the scheduler hands to whatever computes: CPU kernels, torch, or an emulation."""

from collections.abc import Sequence
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray


class LogitsProcessor(Protocol):
    """One sequence's grammar, penalties and log-probabilities. It runs on the host."""

    def process(self, logits: NDArray[np.float32], position: int) -> NDArray[np.float32]:
        """The logits to sample from. Those that it is given stay as they are."""

    def record(self, logits: NDArray[np.float32], position: int, token: int) -> None:
        """`token` was sampled. `logits` are the model's own."""


class Sampling(msgspec.Struct, frozen=True):
    """A temperature of 0 is greedy. Randomness depends only on the seed and the position."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    processor: LogitsProcessor | None = None

    @property
    def is_argmax(self) -> bool:
        """A runner may then choose the token itself: the lowest id among the largest logits."""
        return not self.temperature and self.processor is None


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """Tokens of one sequence to compute in a step, at positions `start` onwards."""

    token_ids: Sequence[int]
    start: int
    blocks: list[int]  # the sequence's block table; it covers at least these tokens
    sampling: Sampling | None  # None when more of the sequence remains, so nothing is sampled


class KvMemory(msgspec.Struct, frozen=True):
    """A runner's KV pool: block `i` is the `block_bytes` at `address + i * block_bytes`."""

    address: int
    num_blocks: int
    block_bytes: int
    dtype: str
    cuda_index: int | None = None  # None for host memory


class Runner(Protocol):
    @property
    def kv(self) -> KvMemory: ...

    @property
    def weights_digest(self) -> str:
        """Equal for two runners only if they compute with the same weights."""

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        """Write the chunks' KV, and return one token for each chunk that samples.

        On return the KV is in memory, ready for another process to read.
        """
