"""What a router counts."""

from bisect import bisect_left
from collections import Counter

import msgspec

from router.answer import Answer
from splitserve.runtime.messages import StageTotals

BUCKETS_S = (0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45, 1, 2, 4, 10, 30, 120)


class Histogram(msgspec.Struct):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    sum_s: float = 0.0

    def observe(self, time_ms: float) -> None:
        self.counts[bisect_left(BUCKETS_S, time_ms / 1000)] += 1
        self.sum_s += time_ms / 1000


class RouterCounters:
    def __init__(self) -> None:
        self.arrivals = self.arrived_prompt_tokens = 0
        self.completed = self.answer_tokens = 0
        self.migrations = 0
        self.local_prefills = 0
        self.refusals: Counter[str] = Counter()
        self.stages = StageTotals()
        self.ttft = Histogram()
        self.tpot = Histogram()

    def arrive(self, answer: Answer) -> None:
        self.arrivals += 1
        self.arrived_prompt_tokens += answer.num_prompt_tokens

    def complete(self, answer: Answer) -> None:
        self.completed += 1
        self.answer_tokens += len(answer)
        self.ttft.observe(answer.ttft_ms)
        if answer.tpot_ms is not None:
            self.tpot.observe(answer.tpot_ms)
        if stages := answer.stages():
            self.stages.add(stages)
