"""What prefix caches would spare the average request, by arithmetic.

A least-recently-used cache keeps what the last so many requests touched: as many as have enough
distinct tokens to fill it. A pool's caches count as one, as if routing always found the right one.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.plan.costs.steady import Floats, MeanRequest
from harness.workload.arrivals import query_rows
from harness.workload.prefixes import Rows
from harness.workload.workload import Lengths, Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Role

_FEWEST_QUERIES, _MOST_QUERIES = 4096, 20_000
_WINDOWS = np.unique(np.geomspace(1, _MOST_QUERIES, 30).astype(np.int64))  # in requests


class _Repeats(NamedTuple):
    """An entry for each segment of a query that an earlier query had too."""

    queries: Rows
    gaps: Rows  # since the last that had it
    num_tokens: NDArray[np.int64]  # of this query's prompt, which that one left in a cache


class _Cached(NamedTuple):
    repeats: _Repeats
    # For each window: the mean request's tokens that others in it have, and all its distinct ones.
    common: Floats
    distinct: Floats


class Reuse:
    def __init__(self, workload: Workload, seed: int) -> None:
        self._workload, self._seed = workload, seed
        self.whole = MeanRequest.of(workload.prompt_lens, workload.output_lens)
        self._requests: dict[tuple[int, bool, int], MeanRequest] = {}

    def request(self, groups: tuple[WorkerGroup, ...], num_copies: float = 1) -> MeanRequest:
        """On a layout's pools or on one of them, with caches `num_copies` times as large."""
        if self._workload.prefixes is None or not any(g.engine.prefix_caching for g in groups):
            return self.whole
        computing = groups[-1] if groups[-1].pool.role is Role.AGGREGATED else groups[0]
        has_answers = computing.pool.role is not Role.PREFILL
        key = (
            self._window(computing, num_copies),
            has_answers,
            self._window(groups[-1], num_copies),
        )
        if key not in self._requests:
            repeats, engine = self._cached[has_answers].repeats, computing.engine
            prompt_lens = self._workload.prompt_lens[self._rows]
            found = repeats.num_tokens * (repeats.gaps < _WINDOWS[key[0]])
            cached_lens = np.bincount(repeats.queries, found, len(prompt_lens)).astype(np.int32)
            cached_lens = np.minimum(cached_lens, prompt_lens - 1)
            cached_lens -= cached_lens % (engine.state_interval or engine.block_size)
            self._requests[key] = dataclasses.replace(
                self.with_hits(self.whole, prompt_lens, cached_lens),
                long_prompt=float(np.quantile(prompt_lens - cached_lens, 0.99)),
                common=float(self._cached[True].common[key[2]]),
            )
        return self._requests[key]

    def with_hits(
        self, request: MeanRequest, prompt_lens: Lengths, cached_lens: Lengths
    ) -> MeanRequest:
        """`request`, with as large a share of its prompt cached as these prompts had."""
        whole, prompts, cached = self.whole, prompt_lens.astype(float), cached_lens.astype(float)
        num_cached = whole.prompt * float(cached.sum() / prompts.sum())
        pairs = whole.pairs * float(1 - (cached**2).sum() / (prompts**2).sum())
        return dataclasses.replace(
            request, prompt=whole.prompt - num_cached, pairs=pairs, cached=num_cached
        )

    def early_turn_share(self, in_flight: float) -> float:
        """Of the turns that repeat an answer, those within so many requests of the turn before."""
        if self._workload.prefixes is None:
            return 0.0
        with_answers, without = self._cached[True].repeats, self._cached[False].repeats
        gaps = with_answers.gaps[with_answers.num_tokens > without.num_tokens]
        return float((gaps < in_flight).mean()) if len(gaps) else 0.0

    def _window(self, group: WorkerGroup, num_copies: float) -> int:
        """The index of the longest window that the pool's KV holds. The first has no repeats."""
        engine, cached = group.engine, self._cached[group.pool.role is not Role.PREFILL]
        num_blocks = max(engine.num_blocks, engine.host_blocks)  # the host has what the GPU has
        kv_tokens = num_copies * group.pool.count * num_blocks * engine.block_size
        return engine.prefix_caching * int((cached.distinct[1:] <= kv_tokens).sum())

    @cached_property
    def _rows(self) -> Rows:
        count = min(max(len(self._workload), _FEWEST_QUERIES), _MOST_QUERIES)
        return query_rows(self._workload, self._seed, count)

    @cached_property
    def _cached(self) -> dict[bool, _Cached]:
        """By whether a pool has the KV of answers, as a prefill pool does not."""
        workload, rows = self._workload, self._rows
        assert workload.prefixes
        chains = workload.prefixes.chains(rows, np.arange(len(rows)) // len(workload))
        queries = np.repeat(np.arange(len(rows)), np.diff(chains.offsets))
        starts = np.roll(chains.ends, 1) * (np.diff(queries, prepend=-1) == 0)
        order = np.argsort(chains.ids, kind="stable")
        is_repeat = np.diff(chains.ids[order]) == 0
        earlier, later = order[:-1][is_repeat], order[1:][is_repeat]
        prompt_lens, gaps = workload.prompt_lens[rows], queries[later] - queries[earlier]
        wanted = np.minimum(chains.ends[later], prompt_lens[queries[later]])
        found = {}
        for has_answers in (False, True):
            lens = prompt_lens + has_answers * (workload.output_lens[rows] - 1)
            num_tokens = np.maximum(np.minimum(wanted, lens[queries[earlier]]) - starts[later], 0)
            by_gap = np.bincount(gaps, num_tokens, _MOST_QUERIES) / len(rows)
            common = np.cumsum(np.cumsum(by_gap))[_WINDOWS - 1] / _WINDOWS
            repeats = _Repeats(queries[later], gaps, num_tokens)
            found[has_answers] = _Cached(repeats, common, _WINDOWS * (lens.mean() - common))
        return found
