"""The prefixes of copies of a log's sessions: each copy's own, after a head that all share."""

import numpy as np

from harness.workload.prefixes import NO_SEGMENT, Ints, Prefixes, Rows

_MOST_HEADS = 16  # lengths to which heads are rounded down, since each is a step of every look-up


class SessionPrefixes:
    """The log's tree, whose top is replaced by heads of several lengths, each within the next."""

    def __init__(self, prefixes: Prefixes | None, shared_tokens: Ints) -> None:
        # A leaf for each row follows the segments, so that a row that shares nothing is a tree too.
        if prefixes is None:
            parents, ends = np.full(len(shared_tokens), NO_SEGMENT), np.zeros(0, np.int32)
        else:
            parents, ends = np.r_[prefixes.parents, prefixes.last_segments], prefixes.ends
        roots = np.where(parents == NO_SEGMENT, np.arange(len(parents)), parents)
        while (roots != (higher := roots[roots])).any():
            roots = higher
        least = np.full(len(parents), shared_tokens.max())
        np.minimum.at(least, roots[len(ends) :], shared_tokens)
        head_lens = least[roots]
        shares = np.arange(_MOST_HEADS) / _MOST_HEADS
        heads = np.unique(np.quantile(head_lens[len(ends) :], shares, method="lower"))
        heads = heads[heads > 0]
        is_in_head = np.append(ends, 0)[parents] <= head_lens
        own_heads = np.searchsorted(heads, head_lens, side="right") - 1  # or NO_SEGMENT
        parents = np.where(is_in_head, own_heads, parents + len(heads))
        self._num_heads, self._ends = len(heads), np.r_[heads, ends].astype(np.int32)
        self._parents = np.r_[np.arange(len(heads)) - 1, parents[: len(ends)]]
        self._last_segments = parents[len(ends) :]

    def of_copies(self, rows: Rows, copies: Rows) -> Prefixes | None:
        """A tree whose rows are these. Only rows of the same copy share more than a head."""
        size, num_heads = len(self._ends), self._num_heads
        if not size:
            return None

        def keys_of(segments: Rows, copies: Rows) -> Rows:
            return np.asarray(segments + (segments >= num_heads) * copies * size)

        def parents_of(keys: Rows) -> Rows:
            return keys_of(self._parents[keys % size], keys // size)

        lasts = keys_of(self._last_segments[rows], copies)
        known, new = set(range(NO_SEGMENT, num_heads)), lasts
        while len(new := np.fromiter(set(new.tolist()) - known, np.intp)):
            known.update(new.tolist())
            new = parents_of(new)
        keys = np.sort(np.fromiter(known, np.intp))  # the first is NO_SEGMENT
        return Prefixes(
            parents=np.searchsorted(keys, parents_of(keys[1:])).astype(np.int32) - 1,
            ends=self._ends[keys[1:] % size],
            last_segments=np.searchsorted(keys, lasts).astype(np.int32) - 1,
            is_stated=True,
        )
