"""The queries of a simulated run: when they come, how long they are, and what they share."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator.state import NONE, SEGMENT
from harness.workload.prefixes import NO_SEGMENT, Prefixes, Rows
from harness.workload.session_draws import Turns
from harness.workload.workload import Workload


@dataclass(frozen=True)
class Queries:
    arrivals_ms: NDArray[np.float64]
    prompt_lens: NDArray[np.int32]
    output_lens: NDArray[np.int32]
    # A tree of `state.SEGMENT`s, whose leaf `q` is the rest of query `q`. None if none share any.
    segments: NDArray[np.void] | None = None
    # Those that only fill the caches, as the requests before them would have. None if none do.
    is_warmup: NDArray[np.bool_] | None = None
    turns: Turns | None = None  # of sessions, whose arrivals and warm-up only a run can tell

    @classmethod
    def of_sessions(cls, workload: Workload, turns: Turns) -> "Queries":
        rows = np.arange(len(turns))
        return cls(
            np.zeros(len(turns)),
            workload.prompt_lens[turns.rows].astype(np.int32),
            workload.output_lens[turns.rows].astype(np.int32),
            segments_of(turns.prefixes, rows, 0 * rows) if turns.prefixes else None,
            turns=turns,
        )

    @classmethod
    def of(cls, workload: Workload, rows: Rows, arrivals_ms: NDArray[np.float64]) -> "Queries":
        """Query `q` is of pass `q // len(workload)`."""
        prefixes, passes = workload.prefixes, np.arange(len(rows)) // len(workload)
        return cls(
            arrivals_ms,
            workload.prompt_lens[rows].astype(np.int32),
            workload.output_lens[rows].astype(np.int32),
            segments_of(prefixes, rows, passes) if prefixes else None,
        )

    def __len__(self) -> int:
        return len(self.arrivals_ms)

    @property
    def judged(self) -> NDArray[np.bool_] | slice:
        """An index of the queries that a run's figures are about."""
        return slice(None) if self.is_warmup is None else ~self.is_warmup

    def first(self, count: int) -> "Queries":
        return Queries(
            self.arrivals_ms[:count],
            self.prompt_lens[:count],
            self.output_lens[:count],
            self.segments,
            None if self.is_warmup is None else self.is_warmup[:count],
        )

    def only(self, kept: NDArray[np.bool_]) -> "Queries":
        """For their figures, and not to be run again."""
        return Queries(self.arrivals_ms[kept], self.prompt_lens[kept], self.output_lens[kept])

    def faster(self, factor: float) -> "Queries":
        return dataclasses.replace(self, arrivals_ms=self.arrivals_ms / factor)


def segments_of(prefixes: Prefixes, rows: Rows, passes: Rows) -> NDArray[np.void]:
    """The tree that `Prefixes.chains` walks: a leaf for each query, then each pass's segments."""
    num_queries, size = len(rows), len(prefixes.ends)
    every_pass = np.repeat(np.arange(passes.max() + 1), size)
    above = np.concatenate(
        [prefixes.last_segments[rows], np.resize(prefixes.parents, every_pass.size)]
    )
    is_inside, starts = above != NO_SEGMENT, prefixes.ends[above]
    copies = np.concatenate([passes, every_pass]) * (starts > prefixes.lasting_len)
    segments = np.empty(len(above), SEGMENT)
    segments["parent"] = np.where(is_inside, num_queries + copies * size + above, NONE)
    segments["start"] = starts * is_inside
    return segments
