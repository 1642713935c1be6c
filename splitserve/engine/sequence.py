"""One request, as an engine sees it."""

from dataclasses import dataclass, field
from typing import Literal

from splitserve.engine.runner import Sampling

FinishReason = Literal["eos", "length", "cancelled"]


@dataclass(eq=False, slots=True)
class Sequence:
    """`num_computed` catches up with `len(tokens)`, by prefill, decode or a transfer alike."""

    tokens: list[int]  # the prompt, then what has been generated
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    # The blocks outlive a sequence that runs to its length, and pass to whoever added it.
    keeps_blocks: bool = False
    num_generated: int = 0
    num_computed: int = 0
    blocks: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    rank: int = 0  # the attention-dp rank that holds it
    has_run: bool = False
    is_decoding: bool = False  # all its tokens but the last have their KV here

    def append(self, token: int) -> None:
        """The one place where a token is added and the end is decided."""
        self.tokens.append(token)
        self.num_generated += 1
        if token in self.stop_token_ids:
            self.finish_reason = "eos"
        elif self.num_generated >= self.max_tokens:
            self.finish_reason = "length"
