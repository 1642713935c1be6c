"""What the requests in flight are like, for admission's predictions. Pure."""

from typing import NamedTuple

_KEPT = 0.99  # of the past, with each answer that ends
_FIRST_GUESS_TOKENS = 256


class Shape(NamedTuple):
    prompt_tokens: float
    output_tokens: float


class Traffic:
    """The requests in flight here, and how much of their `max_tokens` answers tend to use."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._prompt_tokens = self._max_tokens = 0
        self._used = self._allowed = 0.0

    def enter(self, prompt_tokens: int, max_tokens: int) -> None:
        self.in_flight += 1
        self._prompt_tokens += prompt_tokens
        self._max_tokens += max_tokens

    def leave(self, prompt_tokens: int, max_tokens: int, output_tokens: int) -> None:
        self.in_flight -= 1
        self._prompt_tokens -= prompt_tokens
        self._max_tokens -= max_tokens
        if output_tokens:
            self._used = self._used * _KEPT + output_tokens
            self._allowed = self._allowed * _KEPT + max_tokens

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
