"""What a router counts: since it started, and in the last minute. Nothing here runs for a chunk."""

import time
from bisect import bisect_left
from collections import Counter

import msgspec

from router.answer import Answer
from splitserve.config.deployment import Bounds
from splitserve.runtime.messages import StageTotals
from splitserve.traffic.window import Window

_LIMITS_S = (0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45, 1, 2, 4, 10, 30, 120)
_LIMITS_TOKENS = tuple(sorted({round(2 ** (half / 2)) for half in range(41)}))


class Histogram(msgspec.Struct):
    counts: list[int]
    limits: tuple[float, ...] = _LIMITS_S
    total: float = 0.0

    @classmethod
    def over(cls, limits: tuple[float, ...]) -> "Histogram":
        return cls([0] * (len(limits) + 1), limits)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.limits, value)] += 1
        self.total += value


class RouterCounters:
    def __init__(self) -> None:
        self.migrations = 0
        self.local_prefills = 0
        self.refusals: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        self.stages = StageTotals()
        self.ttft = Histogram.over(_LIMITS_S)
        self.tpot = Histogram.over(_LIMITS_S)
        self.prompt_tokens = Histogram.over(_LIMITS_TOKENS)  # at arrival
        self.answer_tokens = Histogram.over(_LIMITS_TOKENS)  # at completion
        self.window = Window()

    def arrive(self, answer: Answer) -> None:
        now_s = time.time()
        self.prompt_tokens.observe(answer.num_prompt_tokens)
        self.window.arrive(now_s, 1)
        sums = self.window.at(now_s).sums
        sums["prompts"] += 1
        sums["prompt_tokens"] += answer.num_prompt_tokens

    def hold_off(self, count: int) -> None:
        """A frontend has refused these without tokenizing them, so their lengths are unknown."""
        self.refusals["held_off"] += count
        self.window.arrive(time.time(), count)
        self._judge("refused", count)

    def end(self, answer: Answer, refusal: str | None, bounds: Bounds | None) -> None:
        """An answer that a stop string or its client cut short is judged by what it had."""
        if refusal:
            self.refusals[refusal] += 1
            self._judge("failed" if refusal == "unavailable" else "refused")
            return
        ttft_ms, tpot_ms = answer.ttft_ms, answer.tpot_ms
        is_late = bool(bounds and ttft_ms > bounds.ttft_ms)
        if bounds and tpot_ms and tpot_ms > bounds.tpot_ms:
            self._judge("late_both" if is_late else "late_tpot")
        elif is_late or answer.is_finished or len(answer):
            self._judge("late_ttft" if is_late else "within")
        if len(answer):
            self._note_answered(answer)
        if answer.is_finished:
            self.answer_tokens.observe(len(answer))
            self.ttft.observe(ttft_ms / 1000)
            if tpot_ms is not None:
                self.tpot.observe(tpot_ms / 1000)
            if stages := answer.stages():
                self.stages.add(stages)

    def note_workers(self, num_prefill: int, num_decode: int) -> None:
        tally = self.window.at(time.time())
        tally.prefill_workers[str(num_prefill)] += 1
        tally.decode_workers[str(num_decode)] += 1

    def _judge(self, outcome: str, count: int = 1) -> None:
        self.outcomes[outcome] += count
        self.window.at(time.time()).outcomes[outcome] += count

    def _note_answered(self, answer: Answer) -> None:
        tally = self.window.at(time.time())
        tally.sums["answers"] += 1
        tally.sums["answer_tokens"] += len(answer)
        tally.ttft_ms[f"{answer.ttft_ms:.2g}"] += 1
        if answer.tpot_ms is not None:
            tally.tpot_ms[f"{answer.tpot_ms:.2g}"] += 1
        if answer.num_cached is not None:  # some engines do not say
            tally.sums["looked_up_tokens"] += answer.num_prompt_tokens
            tally.sums["cached_tokens"] += answer.num_cached
