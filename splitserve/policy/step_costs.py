"""The step-cost table: how long a worker takes over a step or a hand-off. Pure."""

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray


class StepWork(msgspec.Struct, frozen=True):
    """What one engine step computes."""

    num_prefill_tokens: int = 0
    # Query-key pairs of the prefill chunks: the sum of count * (start + count / 2).
    num_prefill_pairs: float = 0.0
    num_decodes: int = 0
    # KV tokens that the decodes read: the sum of their lengths, the token being fed included.
    num_context_tokens: int = 0
    # Requests that compute their first step on this worker, local or handed over.
    num_new_requests: int = 0


class StepCosts(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's whole time for a step, its host's included."""

    # What depends only on the number of tokens in the step, as points to interpolate between.
    token_counts: tuple[int, ...]
    dense_ms: tuple[float, ...]
    pair_ms: float
    context_token_ms: float
    request_ms: float
    transfer_base_ms: float
    transfer_token_ms: float
    prefill_step_ms: float = 0.0  # once in a step that has any prompt tokens
    prefill_token_ms: float = 0.0
    decode_ms: float = 0.0

    def dense_ms_at(self, num_tokens: ArrayLike) -> NDArray[np.float64]:
        """Past the last point, time is proportional to tokens."""
        beyond = np.maximum(1, np.divide(num_tokens, self.token_counts[-1]))
        within = np.interp(np.asarray(num_tokens, np.float64), self.token_counts, self.dense_ms)
        return np.asarray(within * beyond)

    def step_ms(self, work: StepWork) -> float:
        return (
            float(self.dense_ms_at(work.num_prefill_tokens + work.num_decodes))
            + (work.num_prefill_tokens > 0) * self.prefill_step_ms
            + work.num_prefill_tokens * self.prefill_token_ms
            + work.num_prefill_pairs * self.pair_ms
            + work.num_decodes * self.decode_ms
            + work.num_context_tokens * self.context_token_ms
            + work.num_new_requests * self.request_ms
        )

    def transfer_ms(self, num_tokens: int) -> float:
        return self.transfer_base_ms + num_tokens * self.transfer_token_ms
