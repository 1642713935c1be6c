"""A prompt's length, which a log may split into several columns."""

import re

import numpy as np

from harness.workload.columns import Column, plain_name
from harness.workload.numbers import LengthReader, NumberReader
from harness.workload.optional_columns import numbers_in
from harness.workload.workload import Lengths
from splitserve.errors import BadInput

_LIFETIME = re.compile(r"\d[mh]")
_READ = re.compile(r"cache(read|hit|d)")
_NOT_CACHED = re.compile(r"(un|non|not)cached|cachemiss")
_ANTHROPICS = re.compile(r"cache(read|creation|write)(input)?tokens")
_LEAST_EXCEEDING = 0.1  # of the rows with cached tokens; fewer are faults in the log


class PromptLengthReader:
    """Anthropic's `input_tokens` leave out what a cache read or wrote. OpenAI's include it."""

    def __init__(self, *, is_chosen: bool) -> None:
        self._is_chosen = is_chosen
        self._own = LengthReader()
        self._numbers = NumberReader(whole=True)
        self._cached: list[Lengths] = []  # read or written
        self._read: list[Lengths] = []
        self._cache_names: dict[str, None] = {}
        self._is_anthropics = False

    def add(self, column: Column) -> None:
        own = self._own.add(column)
        for other in column.summands:
            own += self._lengths(other)
        # A gateway may give one count under two names, or by how long the cache keeps it.
        read, written, by_lifetime, in_details = np.zeros((4, len(own)), np.int32)
        unknown = []
        for other in column.similar:
            name = plain_name(other.name.removeprefix(column.parent))
            if "cache" not in name or _NOT_CACHED.search(name):
                unknown.append(other)
            elif _LIFETIME.search(name):
                by_lifetime += self._lengths(other)
                self._cache_names[other.name] = None
            else:
                kind = in_details if "details" in name else read if _READ.search(name) else written
                np.maximum(kind, self._lengths(other), out=kind)
                if kind is not in_details:
                    self._cache_names[other.name] = None
                self._is_anthropics |= _is_anthropics(column, name)
        written = np.maximum(written, by_lifetime)
        self._cached.append(read + written)
        self._read.append(np.maximum(read, in_details))
        for other in () if self._is_chosen else unknown:
            self._check_counted(other, column, own, self._read[-1] + written)

    def lengths(self, notes: list[str]) -> Lengths | None:
        if (own := self._own.lengths()) is None or not (
            cached := np.concatenate(self._cached)
        ).any():
            return own
        is_beside = self._is_anthropics or (cached > own)[cached > 0].mean() > _LEAST_EXCEEDING
        names = " and ".join(f"{name!r:.80}" for name in self._cache_names)
        how = (
            "are added to the prompts' lengths" if is_beside else "are within the prompts' lengths"
        )
        notes.append(f"The tokens of {names} {how}.")
        return own + cached if is_beside else own

    def cache_reads(self) -> Lengths | None:
        return np.concatenate(self._read) if self._read else None

    def unused_reads(self, lens: Lengths) -> list[str]:
        """A note, for a log that does not say whose tokens a cache held."""
        if not (num_read := np.concatenate(self._read).sum()):
            return []
        return [
            f"The log's cache held {num_read / max(num_read, lens.sum()):.0%} of the prompt "
            "tokens, but none are taken to be shared: name the sessions with --column "
            "session=NAME, or give --shared-prefix."
        ]

    def _lengths(self, column: Column) -> Lengths:
        return numbers_in(self._numbers, column, len(column.cells)).clip(max=2**24).astype(np.int32)

    def _check_counted(self, other: Column, column: Column, own: Lengths, cached: Lengths) -> None:
        try:
            lens = numbers_in(NumberReader(whole=True), other, len(own))
        except BadInput:
            return  # no numbers, so no lengths
        if (is_apart := (lens > 0) & (lens != own) & (abs(lens - own) != cached)).any():
            raise other.refusal(
                int(is_apart.argmax()),
                f"and looks like prompt tokens beside {column.name!r}: count both with --column "
                f"'prompt_tokens={column.name}+{other.name}', or name the one with whole prompts",
            )


def _is_anthropics(column: Column, cache_name: str) -> bool:
    """Gateways and OpenTelemetry keep Anthropic's names for the cache, but beside a total."""
    is_own = plain_name(column.name.removeprefix(column.parent)) == "inputtokens"
    return is_own and bool(_ANTHROPICS.fullmatch(cache_name)) and "gen_ai" not in column.parent
