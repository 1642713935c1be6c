"""The autoscaler on a virtual clock: it is fed the counters that the traffic would give."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.autoscale.capacity import Capacity
from harness.autoscale.policy import Autoscaler, Reading, Totals
from harness.autoscale.settings import Autoscaling, Counts
from harness.autoscale.traffic import Traffic
from harness.results import ScheduleStep
from splitserve.policy.dispatcher import CAP_BOUNDS


@dataclass(frozen=True)
class Replay:
    schedule: tuple[ScheduleStep, ...]  # what is paid for: also workers that start or drain
    ready: NDArray[np.int64]  # each tick's `Counts`
    gpu_hours: float


class _Workers:
    """A worker starts as soon as there are devices for it, and the newest is the first to go."""

    def __init__(self, settings: Autoscaling, counts: Counts) -> None:
        self._settings = settings
        self.asked = self.ready = self.paid = counts
        self._ready_at_s = [[0.0] * count for count in counts]
        self._gone_at_s: list[list[float]] = [[], []]

    def advance(self, now_s: float, answer_s: float) -> None:
        """`answer_s` is how long a generating worker takes to drain."""
        if self.asked == self.ready == self.paid:
            return
        settings, pools = self._settings, range(2)
        for pool in pools:
            while len(self._ready_at_s[pool]) > self.asked[pool]:
                if self._ready_at_s[pool].pop() <= now_s:
                    self._gone_at_s[pool].append(now_s + answer_s * pool)
            self._gone_at_s[pool] = [at_s for at_s in self._gone_at_s[pool] if at_s > now_s]
        for pool in pools:
            while len(self._ready_at_s[pool]) < self.asked[pool]:
                in_use = settings.num_devices(self._paid())
                if in_use + settings.sizes[pool] > settings.most_devices:
                    break
                self._ready_at_s[pool].append(now_s + settings.start_s)
        self.ready = Counts(*(sum(at_s <= now_s for at_s in each) for each in self._ready_at_s))
        self.paid = self._paid()

    def _paid(self) -> Counts:
        return Counts(*(len(self._ready_at_s[n]) + len(self._gone_at_s[n]) for n in range(2)))


class _Counters:
    """A router's, by a fluid queue. Only the autoscaler sees them: `attainment` simulates anew."""

    def __init__(self, tick_s: float, longest_wait_s: float) -> None:
        self._tick_s, self._longest_wait_s = tick_s, longest_wait_s
        self._arrivals = self._completed = 0
        self._prompt_tokens = self._answer_tokens = self._waiting = self._refused = 0.0
        self._ending: dict[int, list[tuple[int, float]]] = defaultdict(list)  # by tick

    def count(
        self, tick: int, count: int, prompts: float, answers: float, most_qps: float, token_s: float
    ) -> None:
        """A tick's arrivals, and their tokens."""
        self._arrivals += count
        self._prompt_tokens += prompts
        queued = max(self._waiting + count - most_qps * self._tick_s, 0.0)
        self._waiting = min(queued, most_qps * self._longest_wait_s)
        self._refused += queued - self._waiting
        if count:
            self._ending[tick + round(answers / count * token_s / self._tick_s)].append(
                (count, answers)
            )
        for num_ended, num_tokens in self._ending.pop(tick, ()):
            self._completed += num_ended
            self._answer_tokens += num_tokens

    def reading(self, workers: _Workers) -> Reading:
        totals = Totals(
            self._arrivals,
            self._prompt_tokens,
            int(self._refused),
            self._completed,
            self._answer_tokens,
        )
        in_flight = self._arrivals - self._completed
        return Reading(totals, in_flight, int(self._waiting), 1.0, workers.ready, workers.asked)


def replay(capacity: Capacity, traffic: Traffic, first: Counts | None = None) -> Replay:
    """It starts with the `first` workers, or else with enough for the first load."""
    settings, policy, tick_s = capacity.settings, Autoscaler(capacity), traffic.tick_s
    workers = _Workers(settings, first or policy.first_counts(traffic.first_qps, traffic.first_mix))
    steps = [(0.0, workers.paid, "the start")]
    ready, reason, num_ticks = [], "", len(traffic.arrivals)
    counters = _Counters(tick_s, CAP_BOUNDS * settings.bounds.ttft_ms / 1000)
    policy.step(0.0, counters.reading(workers))
    columns = (traffic.arrivals, traffic.prompt_tokens, traffic.answer_tokens)
    for tick, (count, prompts, answers) in enumerate(
        zip(*(column.tolist() for column in columns), strict=True)
    ):
        now_s, mix = (tick + 1) * tick_s, policy.mix
        token_s = capacity.token_s(mix)
        ready.append(workers.ready)
        most_qps = capacity.steady_qps(workers.ready, mix)
        counters.count(tick, count, prompts, answers, most_qps, token_s)
        workers.advance(now_s, mix.answer * token_s)
        if decision := policy.step(now_s, counters.reading(workers)):
            workers.asked, reason = decision
            workers.advance(now_s, mix.answer * token_s)
        if workers.paid != steps[-1][1] and tick < num_ticks - 1:
            steps.append((now_s, workers.paid, reason))

    schedule = tuple(
        ScheduleStep(
            start_s=start_s,
            layout=str(settings.layout(counts)),
            devices=settings.num_devices(counts),
            reason=reason,
        )
        for start_s, counts, reason in steps
    )
    lengths_s = np.diff([step.start_s for step in schedule], append=traffic.duration_s)
    gpu_hours = float(lengths_s @ [step.devices for step in schedule]) / 3600
    return Replay(schedule, np.array(ready), gpu_hours)
