"""What the requests in flight are like, for admission's predictions. Pure."""

import itertools
from typing import NamedTuple

from router.answer import Answer

_KEPT = 0.99  # of the past, with each answer that ends
_FIRST_GUESS_TOKENS = 256


class Shape(NamedTuple):
    prompt_tokens: float
    output_tokens: float


class Traffic:
    """The requests in flight here, and how much of their `max_tokens` answers tend to use."""

    def __init__(self) -> None:
        self._answers: dict[int, Answer] = {}  # by identity, oldest first
        self._prompt_tokens = self._max_tokens = 0
        self._used = self._allowed = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._answers)

    def enter(self, answer: Answer) -> None:
        self._answers[id(answer)] = answer
        self._prompt_tokens += answer.num_prompt_tokens
        self._max_tokens += answer.max_tokens

    def leave(self, answer: Answer) -> None:
        del self._answers[id(answer)]
        self._prompt_tokens -= answer.num_prompt_tokens
        self._max_tokens -= answer.max_tokens
        if len(answer):
            self._used = self._used * _KEPT + len(answer)
            self._allowed = self._allowed * _KEPT + answer.max_tokens

    def tokens_left(self, rank: int, usual: Shape) -> float:
        """How far the answer with `rank` older ones is from the usual length. 0 if unknown."""
        answer = next(itertools.islice(self._answers.values(), rank, None), None)
        return 0 if answer is None else max(usual.output_tokens - len(answer), 0)

    def shape(self, prompt_tokens: float, max_tokens: float) -> Shape:
        if not self._allowed:
            return Shape(prompt_tokens, min(max_tokens, _FIRST_GUESS_TOKENS))
        return Shape(prompt_tokens, max(max_tokens * self._used / self._allowed, 1))

    def usual(self, prompt_tokens: int, max_tokens: int) -> Shape:
        """The average request, with this one among them."""
        count = self.in_flight + 1
        return self.shape(
            (self._prompt_tokens + prompt_tokens) / count, (self._max_tokens + max_tokens) / count
        )
