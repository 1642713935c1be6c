"""One request, as an engine sees it."""

from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Literal

from splitserve.engine.block_hashes import BlockHash, block_hashes, hashes_after
from splitserve.engine.runner import Sampling

FinishReason = Literal["eos", "length", "cancelled"]


@dataclass(eq=False, slots=True)
class Sequence:
    """`num_computed` catches up with `len(tokens)`, by prefill, decode or a transfer alike."""

    # The prompt, then what has been generated. In a worker it is an array of 32-bit integers, which
    # is sliced and hashed with no Python object for each token.
    tokens: MutableSequence[int]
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
    cache_salt: str | None = None  # it shares blocks only with sequences of the same salt
    hashes: list[BlockHash] = field(default_factory=list)  # of its first blocks, as far as needed
    num_published: int = 0  # of its first blocks, which it may share and never writes to
    num_cached_tokens: int = 0  # of the prompt, found in the cache when it first ran
    num_host_tokens: int = 0  # those of them that were loaded from host memory

    def hash_blocks(self, count: int, block_size: int) -> list[BlockHash]:
        """The hashes of its first `count` blocks, which its tokens must fill."""
        if len(self.hashes) < count:
            tokens = self.tokens[len(self.hashes) * block_size : count * block_size]
            if self.hashes:
                self.hashes += hashes_after(self.hashes[-1], tokens, block_size)
            else:
                self.hashes = block_hashes(tokens, block_size, self.cache_salt)
        return self.hashes[:count]

    def append(self, token: int) -> None:
        """The one place where a token is added and the end is decided."""
        self.tokens.append(token)
        self.num_generated += 1
        if token in self.stop_token_ids:
            self.finish_reason = "eos"
        elif self.num_generated >= self.max_tokens:
            self.finish_reason = "length"
