"""Which of a workload's requests begin with the same tokens, as a tree of segments."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_SEGMENT = NO_ROW = -1
Ints = NDArray[np.int32]
Rows = NDArray[np.intp]


class Chains(NamedTuple):
    """Query `q` begins with the segments `offsets[q]:offsets[q + 1]`, in that order."""

    offsets: NDArray[np.int64]
    ids: NDArray[np.int64]  # an equal id means equal tokens, from the first up to the segment's end
    ends: Ints  # tokens from the start of the prompt to the end of the segment


@dataclass(frozen=True, kw_only=True, eq=False)
class Prefixes:
    """A segment is a stretch of tokens that several requests have, each of them whole.

    A request's tokens are its prompt and then its answer. Its chain reaches past its prompt if a
    later turn repeats its answer. What follows a chain is that request's alone.
    """

    parents: Ints  # of each segment: the one before it, or NO_SEGMENT
    ends: Ints  # of each segment
    last_segments: Ints  # of each row: where its chain ends, or NO_SEGMENT
    # The workload says what it shares, so its rows are in the order in which they are to be sent.
    # Else its prompts merely have common tokens.
    is_stated: bool
    # Segments that end within so many tokens are system prompts, which outlast a pass of the rows.
    lasting_len: int = 0

    def chains(self, rows: Rows, passes: Rows) -> Chains:
        """The chains of queries, each of a row in some pass. A pass has segments of its own."""
        depths = np.zeros(len(rows), np.int64)
        queries, segments = np.arange(len(rows)), self.last_segments[rows]
        levels = []
        while len(queries := queries[is_inside := segments != NO_SEGMENT]):
            segments = segments[is_inside]
            levels.append((queries, segments))
            depths[queries] += 1
            segments = self.parents[segments]
        offsets = np.concatenate([[0], np.cumsum(depths)])
        ids, ends = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int32)
        for height, (queries, segments) in enumerate(levels, 1):
            places = offsets[queries + 1] - height
            ends[places] = self.ends[segments]
            is_renewed = ends[places] > self.lasting_len
            ids[places] = segments + is_renewed * passes[queries] * len(self.ends)
        return Chains(offsets, ids, ends)


def prefix_tree(
    sources: Rows, shared_lens: Ints, *, is_stated: bool, lasting_len: int = 0
) -> Prefixes | None:
    """Each row repeats the first `shared_lens` tokens of its source. None if no row does.

    A source is the row that brought the last of those tokens, so it shares fewer itself.
    """
    sharing = np.flatnonzero(shared_lens)
    if not len(sharing):
        return None
    assert (shared_lens[sources[sharing]] < shared_lens[sharing]).all()
    keys = sources[sharing].astype(np.int64) << 32 | shared_lens[sharing]
    keys, segments = np.unique(keys, return_inverse=True)
    owners = keys >> 32
    last_segments = np.full(len(sources), NO_SEGMENT, np.int32)
    last_segments[sharing] = segments
    # The segments that one row brought follow one another, and the first follows what it repeats.
    is_first = np.diff(owners, prepend=NO_ROW) != 0
    parents = np.where(is_first, last_segments[owners], np.arange(len(keys)) - 1)
    lasts = np.flatnonzero(np.append(is_first[1:], True))
    last_segments[owners[lasts]] = lasts
    return Prefixes(
        parents=parents.astype(np.int32),
        ends=(keys & 0xFFFFFFFF).astype(np.int32),
        last_segments=last_segments,
        is_stated=is_stated,
        lasting_len=lasting_len,
    )
