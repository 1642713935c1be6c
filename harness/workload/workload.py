"""A workload: how long each request is, and perhaps what it says and when it comes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.workload.prefixes import NO_SEGMENT, Prefixes

Lengths = NDArray[np.int32]
Seconds = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sessions:
    """Which requests wait for which answers. Every array has one entry a sample.

    A session's first turn follows nothing. A sub-agent's first turn follows a turn of its parent,
    whose own next turn does not wait for it, so several turns may follow one.
    """

    ids: Lengths  # of its session, numbered from 0 in order of appearance
    follows: Lengths  # the earlier sample whose answer it waits for, or its own index if none
    pauses_s: Seconds  # from the end of that answer
    shared_tokens: Lengths  # the head of its prompt that all sessions have in common


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """Every array and sequence has one entry a sample."""

    name: str
    prompt_lens: Lengths
    output_lens: Lengths  # what the model is expected to generate, at most `max_output_tokens`
    max_output_tokens: int
    longest_request: int  # the prompt plus answer that an engine must be able to hold
    # True if every answer is forced to its `output_lens`; else the model may stop where it likes.
    ignore_eos: bool = True
    output_limits: Lengths | None = None  # each request's own, in place of `max_output_tokens`
    prompts: Sequence[Lengths] | None = None  # token ids; None if only the lengths are known
    references: Sequence[str | None] | None = None
    arrivals_s: Seconds | None = None  # a trace's own times, ascending from 0
    prefixes: Prefixes | None = None  # None if no two requests begin alike
    sessions: Sessions | None = None  # None if no request waits for another's answer
    official: bool = False  # MLPerf's own data for this model, with its own limit on answers
    notes: tuple[str, ...] = ()  # what was assumed or left out, for the user to read

    def __len__(self) -> int:
        return len(self.prompt_lens)

    @property
    def states_sharing(self) -> bool:
        """By `hash_ids`, as conversations or by `--shared-prefix`."""
        return self.prefixes is not None and self.prefixes.is_stated

    @property
    def repeats_answers(self) -> bool:
        """Whether some prompt holds the answer to an earlier one."""
        if self.prefixes is None:
            return False
        lasts = self.prefixes.last_segments
        return bool(((lasts != NO_SEGMENT) & (self.prefixes.ends[lasts] > self.prompt_lens)).any())

    def max_tokens(self, row: int) -> int:
        """The limit that a request is sent with."""
        limits = self.output_lens if self.ignore_eos else self.output_limits
        return self.max_output_tokens if limits is None else int(limits[row])

    @cached_property
    def digest(self) -> str:
        """Changes with the requests, and not with the name or form of the file."""
        digest = hashlib.sha256(f"{self.max_output_tokens} {self.ignore_eos}".encode())
        for array in (self.prompt_lens, self.output_lens, *(self.prompts or ())):
            digest.update(array.tobytes())
        if self.output_limits is not None:
            digest.update(self.output_limits.tobytes())
        if self.arrivals_s is not None:
            digest.update(np.rint(self.arrivals_s * 1e6).tobytes())
        if (tree := self.prefixes) and tree.is_stated:  # else the prompts say it all
            for array in (tree.parents, tree.ends, tree.last_segments):
                digest.update(array.tobytes())
        if (turns := self.sessions) is not None:
            for array in (turns.ids, turns.follows, turns.shared_tokens):
                digest.update(array.tobytes())
            digest.update(np.rint(turns.pauses_s * 1e3).tobytes())
        for reference in self.references or ():
            digest.update(f"{reference or ''}\0".encode(errors="replace"))
        return digest.hexdigest()[:16]
