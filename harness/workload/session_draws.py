"""The turns that so many open sessions send, drawn from a log. Pure.

The planner and the live client both replay this, so that they meet the same load.

The log's sessions are shuffled and laid end to end in a ring, on a nominal clock. Each open session
is a place that starts at its own point of the ring, and moves on through it. So a
session that ends is replaced by the next, and the places begin in the middle of sessions and of
pauses, as they would be found in a service that has long been running.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.workload.prefixes import NO_ROW, Prefixes, Rows
from harness.workload.session_prefixes import SessionPrefixes
from harness.workload.workload import Seconds, Workload

# A longer pause counts as this long. Someone who has left for hours has no session open.
LONGEST_PAUSE_S = 600.0
NOMINAL_TOKEN_S = 0.01  # of an answer. It only places the starts, and sizes a draw.
_GOLDEN = (5**0.5 - 1) / 2  # spaces any number of places about evenly, and one more moves no other
_PLACES_A_PRIMER = 16  # in flight, since a whole context is the work of many turns


@dataclass(frozen=True, kw_only=True, eq=False)
class Turns:
    """Send turn `q` when `pauses_s[q]` have passed since the answer to `follows[q]` ended.

    The first `num_primers` put each place's context into the caches. The run's clock starts when
    the last of these is answered. Turns that are sent after `settle_s` on that clock are judged.
    Nothing more is sent once a turn that `is_last` has been answered, since a place is then empty.
    """

    rows: Rows
    prefixes: Prefixes | None  # whose rows are these turns, all in one pass
    follows: Rows  # an earlier turn, or NO_ROW for those that are sent at once
    pauses_s: Seconds
    is_last: NDArray[np.bool_]
    num_primers: int
    settle_s: float

    def __len__(self) -> int:
        return len(self.rows)


class SessionDraws:
    def __init__(self, workload: Workload, seed: int) -> None:
        sessions = workload.sessions
        assert sessions is not None
        self._prefixes = SessionPrefixes(workload.prefixes, sessions.shared_tokens)
        is_first = sessions.follows == np.arange(len(workload))
        pauses_s = np.minimum(sessions.pauses_s, LONGEST_PAUSE_S) * ~is_first
        # The gap between two sessions of a place is a pause like any other.
        pauses_s[is_first] = pauses_s.sum() / max((~is_first).sum(), 1)
        answers_s = workload.output_lens * NOMINAL_TOKEN_S
        ends_s, parents = (pauses_s + answers_s).tolist(), sessions.follows.tolist()
        for row in np.flatnonzero(~is_first).tolist():
            ends_s[row] += ends_s[parents[row]]

        ids = np.random.default_rng(seed).permutation(sessions.ids.max() + 1)[sessions.ids]
        lengths_s = np.zeros(ids.max() + 1)
        np.maximum.at(lengths_s, ids, ends_s)
        ring_ends_s = (np.cumsum(lengths_s) - lengths_s)[ids] + ends_s
        # From here on, turns are in the order of the ring.
        self._rows = rows = np.lexsort((ring_ends_s - answers_s, ids))
        self._ids, self._starts_s = ids[rows], (ring_ends_s - answers_s)[rows]
        self._pauses_s, self._ring_s = pauses_s[rows], float(lengths_s.sum())
        after_last = np.searchsorted(self._ids, self._ids)  # of the session before
        follows = np.where(is_first[rows], after_last - 1, np.argsort(rows)[sessions.follows[rows]])
        self._steps_back = np.arange(len(rows)) - follows

    @property
    def turn_s(self) -> float:
        """From one turn of a place to its next, on average and on the nominal clock."""
        return self._ring_s / len(self._rows)

    @cached_property
    def settle_s(self) -> float:
        """By then every place has sent a turn, and finished sessions take their room in caches."""
        return float(self._pauses_s.max()) + 2 * self.turn_s

    def turns(self, num_sessions: int, judged_s: float) -> Turns:
        """Enough to go on for `judged_s` after settling, with answers at 100 tokens a second.

        A longer draw has the same turns, and more after them.
        """
        size, places = len(self._rows), np.arange(num_sessions)
        begins_s = (places + 0.5) * _GOLDEN % 1 * self._ring_s
        # A position counts turns along the ring, lap after lap.
        firsts = self._position(begins_s)
        counts = self._position(begins_s + self.settle_s + judged_s) + 1 - firsts
        ends, place = np.cumsum(counts), np.repeat(places, counts)
        positions = np.arange(ends[-1]) + (firsts - (ends - counts))[place]
        at = positions % size
        parents = positions - self._steps_back[at]

        opens = parents < firsts[place]  # it follows a turn from before the start
        primers = np.unique(np.stack([place[opens], parents[opens]]), axis=1)
        primers = primers[:, np.argsort(self._time_s(primers[1]) - begins_s[primers[0]])]
        num_primers = primers.shape[1]
        in_flight = math.ceil(num_sessions / _PLACES_A_PRIMER)
        follows = np.where(opens, -1, np.arange(len(at)) - self._steps_back[at]) + num_primers
        pauses_s = np.where(opens, self._time_s(positions) - begins_s[place], self._pauses_s[at])

        laps, at = np.divmod(np.concatenate([primers[1], positions]), size)
        copies = (laps + 1) * (self._ids[-1] + 1) + self._ids[at]
        is_last = np.zeros(len(at), np.bool_)
        is_last[num_primers + ends - 1] = True
        return Turns(
            rows=self._rows[at],
            prefixes=self._prefixes.of_copies(
                self._rows[at], copies * num_sessions + np.concatenate([primers[0], place])
            ),
            follows=np.concatenate(
                [np.maximum(np.arange(num_primers) - in_flight, NO_ROW), follows]
            ),
            pauses_s=np.concatenate([np.zeros(num_primers), pauses_s]),
            is_last=is_last,
            num_primers=num_primers,
            settle_s=self.settle_s,
        )

    def _position(self, times_s: Seconds) -> Rows:
        """Of the first turn that starts at or after each time."""
        laps, rest_s = np.divmod(times_s, self._ring_s)
        return np.asarray(
            laps.astype(np.intp) * len(self._rows) + np.searchsorted(self._starts_s, rest_s)
        )

    def _time_s(self, positions: Rows) -> Seconds:
        laps, at = np.divmod(positions, len(self._rows))
        return np.asarray(laps * self._ring_s + self._starts_s[at])
