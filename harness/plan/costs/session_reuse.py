"""What prefix caches would spare the average turn of open sessions, by arithmetic.

A least-recently-used cache keeps a token for some lifetime after its last use. A longer one spares
more turns, and takes more memory for each. A pool's caches count as one.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import MeanRequest
from harness.plan.simulator.traces import new_tokens
from harness.workload.session_draws import LONGEST_PAUSE_S
from harness.workload.workload import Lengths, Workload
from splitserve.config.deployment import WorkerGroup

_SPARED_SHARES = (0.5, 0.75, 0.9, 0.95, 0.98, 1.0)  # of the turns, whose pauses a lifetime covers


class Lifetime(NamedTuple):
    request: MeanRequest
    token_s: float  # what the average turn takes of a cache: tokens, times seconds


class SessionReuse(Reuse):
    def __init__(self, workload: Workload, seed: int, percentile: float) -> None:
        super().__init__(workload, seed)
        self._percentile = percentile

    def request(self, groups: tuple[WorkerGroup, ...], num_copies: float = 1) -> MeanRequest:
        """With caches that never evict. How many sessions that allows is for `lifetimes`."""
        caches = any(group.engine.prefix_caching for group in groups)
        return self.lifetimes[-1].request if caches else self.whole

    def early_turn_share(self, in_flight: float) -> float:
        return 0.0

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """From that of no time, in which only the shared head stays, to the longest pause."""
        workload, sessions = self._workload, self._workload.sessions
        assert sessions
        prompt_lens = workload.prompt_lens
        heads = np.minimum(sessions.shared_tokens, prompt_lens - 1)
        found = (
            np.maximum(prompt_lens - new_tokens(workload), heads) if workload.prefixes else heads
        )
        pauses_s, own = np.minimum(sessions.pauses_s, LONGEST_PAUSE_S), found - heads
        lifetimes = [Lifetime(self._request(heads, heads), 0.0)]
        for lifetime_s in np.unique(np.quantile(pauses_s, _SPARED_SHARES)):
            token_s = own * np.minimum(pauses_s, lifetime_s) + (prompt_lens - found) * lifetime_s
            cached_lens = heads + own * (pauses_s <= lifetime_s)
            lifetimes.append(Lifetime(self._request(cached_lens, heads), float(token_s.mean())))
        return lifetimes

    def _request(self, cached_lens: Lengths, heads: Lengths) -> MeanRequest:
        prompt_lens = self._workload.prompt_lens
        return dataclasses.replace(
            self.with_hits(self.whole, prompt_lens, cached_lens),
            long_prompt=float(np.percentile(prompt_lens - cached_lens, self._percentile)),
            common=float(heads.mean()),
        )
