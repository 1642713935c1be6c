"""Mooncake's `hash_ids`: a name for each block of a prompt, equal where the blocks are."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.workload.columns import Column
from harness.workload.common_prefixes import common_prefixes
from harness.workload.limits import MAX_TOKEN_IDS, check_limit
from harness.workload.optional_columns import is_blank
from harness.workload.prefixes import Ints, Prefixes, Rows, prefix_tree
from splitserve.errors import BadInput

MOONCAKE_BLOCK_TOKENS = 512
# Among block sizes that fit a file equally well, the first here is taken.
_USUAL_BLOCK_TOKENS = sorted(
    (2**n for n in range(17)), key=lambda size: abs(size.bit_length() - 10)
)
_MOST_ROWS = 0.9
_ID = re.compile(r"-?\w[\w-]*")
_BETWEEN_IDS = re.compile(r"[\s,;|'\"]+")
_TO_IGNORE = "add --column hash_ids= to ignore them"


@dataclass(frozen=True)
class HashIds:
    ids: NDArray[np.int64]  # of all rows, one row after another
    counts: Ints

    def prefixes(
        self, rows: Rows, prompt_lens: Ints, place: Callable[[int], str], notes: list[str]
    ) -> Prefixes | None:
        """What these rows share, in this order. Nothing says whether a turn repeats an answer."""
        starts = (np.cumsum(self.counts) - self.counts)[rows]
        counts, lens = self.counts[rows], prompt_lens[rows]
        if not counts.any():
            return None
        size = _block_tokens(counts[counts > 0], lens[counts > 0])
        needed = -(-lens // size)
        is_long = counts > lens // size + 1  # some traces name the empty block after a full one
        row = int(is_long.argmax())
        if is_long.mean() > 1 - _MOST_ROWS:
            raise BadInput(
                f"{place(rows[row])}: 'hash_ids' names {counts[row]:,} blocks, and a prompt of "
                f"{lens[row]:,} tokens has {needed[row]:,} of {size:,} tokens: give one id for "
                f"each block, with one block size in all rows, or {_TO_IGNORE}"
            )
        notes.append(f"Prompts share what 'hash_ids' say, taken as blocks of {size:,} tokens.")
        if is_long.any():
            notes.append(
                f"In {is_long.sum():,} of {len(rows):,} requests 'hash_ids' go on past the prompt, "
                f"and the rest is ignored; the first is {place(rows[is_long].min())}."
            )
        if (is_short := counts < lens // size).any():
            notes.append(
                f"In {is_short.sum():,} of {len(rows):,} requests 'hash_ids' end before the prompt "
                f"does, whose rest is not shared; the first is {place(rows[is_short].min())}."
            )
        sources, blocks = common_prefixes(self.ids, starts, np.minimum(counts, needed))
        shared_lens = np.minimum(blocks * size, np.minimum(lens, lens[sources]))
        return prefix_tree(sources, shared_lens, is_stated=True)


class HashIdReader:
    def __init__(self) -> None:
        self._ids = array("q")
        self._counts = array("i")

    def add(self, column: Column | None, size: int) -> None:
        cells = column.cells if column else [[]] * size
        if column:
            try:
                if set(map(type, cells)) != {list}:
                    raise TypeError
                self._ids.fromlist(list(chain.from_iterable(cells)))  # all or nothing
            except (TypeError, OverflowError):
                cells = [_ids_in(column, index) for index in range(size)]
                self._ids.extend(chain.from_iterable(cells))
            check_limit(len(self._ids), MAX_TOKEN_IDS, "hash ids")
        self._counts.fromlist(list(map(len, cells)))

    def hash_ids(self) -> HashIds | None:
        if not self._ids:
            return None
        return HashIds(np.frombuffer(self._ids, np.int64), np.frombuffer(self._counts, np.int32))


def _block_tokens(counts: Ints, lens: Ints) -> int:
    """The size at which the ids cover the prompts, with or without a last, partial block."""

    def share_covered(size: int) -> float:
        return float((np.abs(counts * float(size) - lens) < size).mean())

    least_that_covers = int((-(-lens // counts)).max())
    sizes = max(_USUAL_BLOCK_TOKENS, key=share_covered), least_that_covers
    return next((n for n in sizes if share_covered(n) >= _MOST_ROWS), MOONCAKE_BLOCK_TOKENS)


def _ids_in(column: Column, index: int) -> list[int]:
    """A list, or its text in a CSV cell. Only an id's equality counts, so any name will do."""
    cell: Any = column.cells[index]
    if isinstance(cell, list | tuple | np.ndarray):
        names = list(cell)
    elif is_blank(cell):
        names = []
    elif isinstance(cell, str):
        names = list(filter(None, _BETWEEN_IDS.split(cell.strip().strip("[](){}"))))
    else:
        names = [cell]
    ids = []
    for name in names:
        is_whole = isinstance(name, float) and name.is_integer()
        text = str(int(name) if is_whole else name)
        if name is None or not _ID.fullmatch(text):
            why = f"and {text!r:.30} is no id: give a list of whole numbers, or {_TO_IGNORE}"
            raise column.refusal(index, why)
        is_small = len(text) <= 20 and text.removeprefix("-").isdecimal() and abs(int(text)) < 2**63
        ids.append(int(text) if is_small else hash(text))
    return ids
