"""How much slower than planned a pool's steps really are. Pure.

The router cannot see how an engine grouped prompts into steps, so the step costs give a range for
the time of some work. The slowdown is 1 while the measured time lies in that range.
"""

import math
from typing import NamedTuple

from splitserve.config.deployment import WorkerGroup
from splitserve.policy.books import pool_facts
from splitserve.policy.forecast import mean_step_ms

_HORIZON_MS = 12_000.0  # of each worker's busy time, over which the past fades
_LEAST_EVIDENCE_MS = 2000.0
# A lone observation counts as at most this much slower than the estimate: it may be a stall.
_OUTLIER = 2.0


class TimeRange(NamedTuple):
    low_ms: float
    high_ms: float


class PoolSpeed:
    def __init__(self, group: WorkerGroup, num_workers: int, num_instances: int = 1) -> None:
        """A worker can be `num_instances` entries in discovery, which step together."""
        assert group.costs
        self.costs, self.facts = group.costs, pool_facts(group, group.costs, 1)
        self.scheduling, self.stream_interval = (
            group.engine.scheduling,
            group.engine.stream_interval,
        )
        self.num_instances = num_instances
        self.slowdown = 1.0
        self._dense_ms = self.costs.dense_ms_at(
            range(round(self.facts.max_num_tokens) + 1)
        ).tolist()
        self._num_workers = max(num_workers, 1)  # an autoscaled pool may start empty
        self._measured_ms = self._low_ms = self._high_ms = self._lag_ms = 0.0
        self._was_outlier = False

    def step_ms(
        self, batch: float, held: float, chunk: float = 0, prompt: float = 1, cached: float = 0
    ) -> float:
        """A planned step: `batch` requests that each hold `held` tokens, and a prompt's chunk."""
        costs, fed = self.costs, self.facts.tokens_fed
        return float(mean_step_ms(costs, self._dense_ms, fed, chunk, prompt, cached, batch, held))

    def prompt_ms(
        self, prompt: int, num_queued: int, batch: float, held: float, cached: int = 0
    ) -> TimeRange:
        """What a prompt adds to a worker's steps, with `num_queued` tokens waiting behind it.

        `prompt` counts the tokens that are computed, which attend to `cached` more.
        It may have had steps to itself, or shared full ones. A long queue means the latter.
        """
        if self.scheduling.prefill_first:
            batch = 0
        decode_ms = self.step_ms(batch, held) if batch else 0.0
        room = max(self.facts.max_num_tokens - batch * self.facts.tokens_fed, 1)
        shared_ms = prompt / room * (self.step_ms(batch, held, room, prompt, cached) - decode_ms)
        if num_queued >= room:
            return TimeRange(shared_ms, shared_ms)
        num_steps = math.ceil(prompt / room)
        chunk = prompt / num_steps
        alone_ms = num_steps * (self.step_ms(batch, held, chunk, prompt, cached) - decode_ms)
        return TimeRange(min(shared_ms, alone_ms), max(shared_ms, alone_ms))

    def note_prompt(self, planned: TimeRange) -> None:
        """A prompt's work is counted when it ends, so the sums can be off by about this much."""
        self._lag_ms = max(self._lag_ms, planned.high_ms)

    def observe(self, measured_ms: float, low_ms: float, high_ms: float) -> None:
        most_ms = _OUTLIER * max(self.slowdown, 1) * (high_ms + self._lag_ms)
        is_first_outlier = measured_ms > most_ms and not self._was_outlier
        self._was_outlier = measured_ms > most_ms
        if is_first_outlier:
            measured_ms = most_ms
        kept = math.exp(-measured_ms / (_HORIZON_MS * self._num_workers))
        self._measured_ms = self._measured_ms * kept + measured_ms
        self._low_ms = self._low_ms * kept + low_ms
        self._high_ms = self._high_ms * kept + high_ms
        self._lag_ms *= kept
        if self._measured_ms >= _LEAST_EVIDENCE_MS:
            self.slowdown = self._estimate()

    def _estimate(self) -> float:
        measured_ms, low_ms, high_ms = self._measured_ms, self._low_ms, self._high_ms
        nearest_ms = min(max(measured_ms, low_ms), high_ms)
        excess_ms = abs(measured_ms - nearest_ms)
        if excess_ms <= 2 * self._lag_ms * math.sqrt(self._num_workers):
            return 1.0
        # Just outside the range, its edge is the fair comparison. Far outside, its middle is.
        middle_ms = (low_ms + high_ms) / 2
        return measured_ms / min(max(middle_ms, nearest_ms - excess_ms), nearest_ms + excess_ms)
