"""The step-cost table, and the one formula for a step's time. Pure."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray


class StepWork(msgspec.Struct, frozen=True):
    """What one engine step computes, over all of a worker's devices."""

    num_prefill_tokens: int = 0
    # Query-key pairs of the prefill chunks: the sum of count * (start + count / 2).
    num_prefill_pairs: float = 0.0
    num_decodes: int = 0  # requests, however many drafts each has
    # KV tokens that the decodes read: the sum of their lengths, the token being fed included.
    num_context_tokens: int = 0
    # Requests that compute their first step on this worker, local or handed over.
    num_new_requests: int = 0
    # Under attention-dp, the most prompt tokens that any one rank has. None if it is not known.
    num_rank_prefill_tokens: int | None = None


class StepCosts(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's whole time for a step, its host's included."""

    # What depends only on the number of tokens fed, as points to interpolate between.
    token_counts: tuple[int, ...]
    dense_ms: tuple[float, ...]
    pair_ms: float
    context_token_ms: float
    request_ms: float
    transfer_base_ms: float
    transfer_token_ms: float
    host_token_ms: float = 0.0  # to load a token's KV from host memory
    prefill_step_ms: float = 0.0  # once in a step that has any prompt tokens
    prefill_token_ms: float = 0.0
    decode_ms: float = 0.0
    # A step with prompt tokens is launched kernel by kernel, and cannot end before the host does.
    launch_ms: float = 0.0
    # Multi-token prediction: each decode feeds its drafts too, and drafting takes its own passes.
    num_drafts: int = 0
    draft_step_ms: float = 0.0  # once in a step that has any decodes
    # Attention-dp: a prompt lies on one rank, and the others wait for it. The other terms assume
    # an even spread, so this prices each token that the busiest rank has beyond its share.
    uneven_token_ms: float = 0.0
    usual_prompt: float = 0.0
    rank_share: float = 1.0
    # From the client to the first worker's queue: HTTP, tokenizing and the engine's look-ahead.
    ingress_base_ms: float = 0.0
    ingress_token_ms: float = 0.0

    def dense_ms_at(self, num_tokens: ArrayLike) -> NDArray[np.float64]:
        """Past the last point, time is proportional to tokens."""
        beyond = np.maximum(1, np.divide(num_tokens, self.token_counts[-1]))
        within = np.interp(np.asarray(num_tokens, np.float64), self.token_counts, self.dense_ms)
        return np.asarray(within * beyond)

    def step_ms(self, work: StepWork) -> float:
        num_fed = work.num_prefill_tokens + work.num_decodes * (1 + self.num_drafts)
        has_prefill, on_rank = work.num_prefill_tokens > 0, work.num_rank_prefill_tokens
        if on_rank is None:
            on_rank = usual_rank_tokens(self, has_prefill, work.num_prefill_tokens)
        return float(
            step_time_ms(
                self,
                float(self.dense_ms_at(num_fed)),
                has_prefill,
                work.num_prefill_tokens,
                work.num_prefill_pairs,
                work.num_decodes,
                work.num_context_tokens,
                work.num_new_requests,
                on_rank,
            )
        )

    def transfer_ms(self, num_tokens: int) -> float:
        return self.transfer_base_ms + num_tokens * self.transfer_token_ms

    def ingress_ms(self, num_tokens: int) -> float:
        return self.ingress_base_ms + num_tokens * self.ingress_token_ms


# The table's plain numbers. Compiled code keeps them in a record with these names.
TERMS = tuple(field.name for field in msgspec.structs.fields(StepCosts) if field.type is float)


def usual_rank_tokens(terms: Any, prefill_share: Any, num_prefill_tokens: Any) -> Any:
    """The prompt tokens on the busiest attention-dp rank, if no rank has two prompts."""
    return np.minimum(num_prefill_tokens, prefill_share * terms.usual_prompt)


def step_time_ms(
    terms: Any,
    dense_ms: Any,
    prefill_share: Any,
    num_prefill_tokens: Any,
    num_prefill_pairs: Any,
    num_decodes: Any,
    num_context_tokens: Any,
    num_new_requests: Any,
    num_rank_prefill_tokens: Any = 0.0,
) -> Any:
    """A step's time, from numbers or from arrays of them. The simulator compiles this with numba.

    `terms` is a `StepCosts`, or a record of its `TERMS`. `dense_ms` is its curve at the tokens fed.
    `prefill_share` is whether the step has prompt tokens; for an average step, the share that do.
    `num_rank_prefill_tokens` are those of the busiest attention-dp rank; without it, all are even.
    """
    uneven_tokens = np.maximum(num_rank_prefill_tokens - num_prefill_tokens * terms.rank_share, 0.0)
    device_ms = (
        dense_ms
        + prefill_share * terms.prefill_step_ms
        + num_prefill_tokens * terms.prefill_token_ms
        + num_prefill_pairs * terms.pair_ms
        + num_decodes * terms.decode_ms
        + num_context_tokens * terms.context_token_ms
        + uneven_tokens * terms.uneven_token_ms
        + np.minimum(num_decodes, 1.0) * terms.draft_step_ms
    )
    return (
        np.maximum(device_ms, prefill_share * terms.launch_ms) + num_new_requests * terms.request_ms
    )
