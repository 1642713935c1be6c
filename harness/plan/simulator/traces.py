"""The part of a trace that a run replays."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator.queries import Queries
from harness.workload.arrivals import arrival_times
from harness.workload.prefixes import NO_SEGMENT, Rows
from harness.workload.workload import Lengths, Workload

_WARMUP_SHARE = 0.25  # of the rows replayed
_COLD_SLOWDOWN = 6.0  # of a warm-up's start, where every conversation under way is computed anew


def trace_queries(workload: Workload, count: int) -> Queries:
    """The first `count` queries of the trace, which repeats, at a mean of one a second."""
    rows = np.arange(count) % len(workload)
    return Queries.of(workload, rows, 1000 * arrival_times(workload, 1.0, count))


def busiest_queries(workload: Workload, count: int, *, caches: bool = False) -> Queries:
    """`count` rows of a longer trace: its busiest stretch for prompts, and that for answers.

    They keep the pace that they have when the whole trace runs at one query a second. With
    `caches`, a stretch begins with a warm-up, unless it begins where the trace does.
    """
    gaps_ms = np.diff(1000 * arrival_times(workload, 1.0, len(workload)), prepend=0.0)
    size, is_warmed = count // 2, caches and workload.prefixes is not None
    lead = int(_WARMUP_SHARE * size) * is_warmed
    first, second = sorted(
        max(_busiest_start(lens, gaps_ms, size - lead) - lead, 0)
        for lens in (
            new_tokens(workload) if is_warmed else workload.prompt_lens,
            workload.output_lens,
        )
    )
    if second - first >= size:
        stretches = [(first, size), (second, count - size)]
    else:  # one stretch holds both
        start = min(max((first + second + size - count) // 2, 0), len(workload) - count)
        stretches = [(start, count)]
    rows = np.concatenate([start + np.arange(length) for start, length in stretches])
    rows = np.minimum(rows, len(workload) - 1)
    slowdowns = np.concatenate(
        [_slowdowns(length, lead * (start > 0)) for start, length in stretches]
    )
    gaps_ms = gaps_ms[rows] * slowdowns
    queries = Queries.of(workload, rows, np.cumsum(gaps_ms) - gaps_ms[0])
    return dataclasses.replace(queries, is_warmup=slowdowns > 1) if is_warmed else queries


def _slowdowns(length: int, num_warmup: int) -> NDArray[np.float64]:
    easing = np.geomspace(_COLD_SLOWDOWN, 1, num_warmup, endpoint=False)
    return np.concatenate([easing, np.ones(length - num_warmup)])


def new_tokens(workload: Workload) -> Lengths:
    """Of each prompt, those that no earlier row has."""
    tree = workload.prefixes
    assert tree
    first_rows = np.full(len(tree.ends), len(workload))
    rows: Rows = np.flatnonzero(tree.last_segments != NO_SEGMENT)
    levels, segments = [], tree.last_segments[rows]
    while len(rows):
        np.minimum.at(first_rows, segments, rows)
        levels.append((rows, segments))
        # A row that is not a segment's first is not the first of any above it.
        goes_on = (first_rows[segments] == rows) & (tree.parents[segments] != NO_SEGMENT)
        rows, segments = rows[goes_on], tree.parents[segments[goes_on]]
    old_lens = np.zeros(len(workload), np.int32)
    for rows, segments in levels:
        is_old = first_rows[segments] < rows
        old_lens[rows] = np.maximum(old_lens[rows], tree.ends[segments] * is_old)
    return np.asarray(np.maximum(workload.prompt_lens - old_lens, 1), np.int32)


def _busiest_start(lens: Lengths, gaps_ms: NDArray[np.float64], size: int) -> int:
    """The first of the `size` successive rows that have the most tokens a second."""
    tokens, time_ms = (np.cumsum(np.r_[0.0, column]) for column in (lens, gaps_ms))
    spans_ms = np.maximum(time_ms[size:] - time_ms[:-size], 1e-9)
    return int(((tokens[size:] - tokens[:-size]) / spans_ms).argmax())
