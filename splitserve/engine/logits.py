"""One sequence's penalties, least length, grammar and log-probabilities.

All of it follows from the sequence's tokens. So a worker that takes over a half-written answer,
after a hand-off or a failure, goes on as the first would have.
"""

from array import array
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from splitserve.engine.grammar import Grammar
from splitserve.engine.sampler import largest

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class LogitsOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The penalties are vLLM's: repetition counts the prompt too, the others only the answer."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    num_top_logprobs: int | None = None  # 0 still gives the sampled token's


class Logprobs(msgspec.Struct, frozen=True):
    sampled: float
    top: list[tuple[int, float]]  # token ids, the likeliest first


class SequenceLogits:
    """A `LogitsProcessor`. `tokens` is the sequence's own, which grow between steps.

    Its last `num_answered` were generated elsewhere, and `min_tokens` is of those still to come.
    """

    def __init__(
        self,
        options: LogitsOptions,
        tokens: Sequence[int],
        num_answered: int,
        stop_ids: frozenset[int],
        grammar: Grammar | None,
    ) -> None:
        self._options = options
        self._tokens = tokens
        self._answer_start = len(tokens) - num_answered
        self._earliest_stop = len(tokens) + options.min_tokens
        self._seen = array("i", tokens[: self._answer_start])
        self._stop_ids = list(stop_ids)
        self._grammar = grammar
        self._only_delays_stop = not grammar and options == LogitsOptions(
            min_tokens=options.min_tokens
        )
        self.logprobs: dict[int, Logprobs] = {}  # by position, until they are sent

    @property
    def failure(self) -> str | None:
        """Of the grammar. The sequence then ends at once."""
        return self._grammar.failure if self._grammar else None

    @property
    def is_spent(self) -> bool:
        """It will change nothing more, so the sequence may go back to the runner's own sampling."""
        return self._only_delays_stop and len(self._tokens) >= self._earliest_stop

    def process(self, logits: NDArray[np.float32], position: int) -> NDArray[np.float32]:
        fresh = list(self._tokens[len(self._seen) : position])
        self._seen.extend(fresh)
        logits = logits.copy()
        self._penalize(logits)
        if self._grammar:
            logits = np.where(self._grammar.allowed_after(fresh), logits, np.float32(-np.inf))
        if position < self._earliest_stop:
            stops, logits[self._stop_ids] = logits[self._stop_ids], -np.inf
            if logits.max() == -np.inf:  # the grammar has ended, and that wins
                logits[self._stop_ids] = stops
        return logits

    def record(self, logits: NDArray[np.float32], position: int, token: int) -> None:
        if (count := self._options.num_top_logprobs) is None:
            return
        shifted = logits - logits.max()
        logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
        best = largest(logprobs, min(count, len(logits))).tolist() if count else []
        top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: -pair[1])
        self.logprobs[position] = Logprobs(float(logprobs[token]), top)

    def _penalize(self, logits: NDArray[np.float32]) -> None:
        options, seen = self._options, np.array(self._seen)
        if (penalty := options.repetition_penalty) != 1:
            repeated = logits[seen]
            with np.errstate(over="ignore"):
                logits[seen] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        if options.presence_penalty or options.frequency_penalty:
            ids, counts = np.unique(seen[self._answer_start :], return_counts=True)
            logits[ids] -= options.frequency_penalty * counts + options.presence_penalty
