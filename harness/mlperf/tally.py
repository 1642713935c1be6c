"""A run's answers, added up: its latencies, and whether they can be believed. Pure."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from harness.mlperf.answer import BURST_GAP_S, Answer
from harness.mlperf.cuts import whole_prompt_tokens
from harness.mlperf.job import LatencyStats
from harness.mlperf.requests import Request
from splitserve.config.deployment import Bounds

# Any busy server or client merges a few tokens now and then. So many, or in most answers, is
# a buffer.
_MANY_TOKENS = 8
# A gateway's recount of the answers is a few percent off.
_LEAST_SHARE_OF_ANSWERS = 0.9


class Timing(msgspec.Struct, gc=False):
    issued_s: float
    ttft_ms: float
    latency_ms: float
    num_tokens: int
    num_first_tokens: int
    had_keep_alives: bool

    @property
    def plain_tpot_ms(self) -> float:
        """MLPerf's, which takes it that the first token came alone."""
        return (self.latency_ms - self.ttft_ms) / max(self.num_tokens - 1, 1)

    @property
    def is_one_piece(self) -> bool:
        return self.num_first_tokens >= self.num_tokens

    @property
    def held_tpot_ms(self) -> float:
        """Of the tokens after the first piece, and never more than the whole time allows."""
        most_ms = self.latency_ms / max(self.num_tokens - 1, 1)
        if self.is_one_piece:
            return most_ms
        num_later = self.num_tokens - self.num_first_tokens
        return min((self.latency_ms - self.ttft_ms) / num_later, most_ms)


class Tally:
    def __init__(self, bounds: Bounds | None) -> None:
        self._bounds = bounds
        self.counts: Counter[str] = Counter()
        self.timings: list[Timing] = []

    def add(self, issued_s: float, request: Request, answer: Answer) -> None:
        assert answer.first_token_s is not None
        counts, bounds, num_tokens = self.counts, self._bounds, answer.num_tokens
        timing = Timing(
            issued_s,
            (answer.first_token_s - issued_s) * 1000,
            (answer.heard_s - issued_s) * 1000,
            num_tokens,
            answer.num_first_tokens,
            answer.num_keep_alives > 0,
        )
        self.timings.append(timing)
        counts["tokens"] += num_tokens
        counts["one token"] += num_tokens < 2
        counts["late rest"] += bool(bounds and timing.plain_tpot_ms > bounds.tpot_ms)
        counts["wrong length"] += request.is_forced and num_tokens != request.max_tokens
        counts["uncounted"] += not answer.is_counted
        counts["cached"] += bool(answer.num_cached_tokens)
        counts["cache reported"] += answer.num_cached_tokens is not None
        counts["cached tokens"] += answer.num_cached_tokens or 0
        counts["lost context"] += (answer.num_cached_tokens or 0) < request.least_cached
        counts["prompt tokens"] += whole_prompt_tokens(answer, request.num_prompt_tokens)
        reached_limit = answer.finish_reason == "length"
        if reached_limit and not answer.is_counted:  # a chunk may have held several tokens
            num_tokens = max(num_tokens, answer.num_bytes // 2)
        num_due = request.max_tokens if request.is_forced or reached_limit else num_tokens
        counts["tokens due"] += num_due
        counts["tokens missing"] += max(num_due - num_tokens, 0)

    @property
    def cache_hit_rate(self) -> float | None:
        counts = self.counts
        if not (counts["cache reported"] and counts["prompt tokens"]):
            return None
        return counts["cached tokens"] / counts["prompt tokens"]

    def tpots_ms(self) -> list[float]:
        """Of the answers that have two tokens."""
        return [tpot_ms for each, tpot_ms in self._with_tpots() if each.num_tokens > 1]

    def good_issued_s(self) -> list[float]:
        """When the answers within both bounds were asked for."""
        bounds = self._bounds
        return [
            each.issued_s
            for each, tpot_ms in self._with_tpots()
            if bounds and each.ttft_ms <= bounds.ttft_ms and tpot_ms <= bounds.tpot_ms
        ]

    def cut_answers(self) -> str | None:
        """Shorter answers are a lighter load than the one that the result would be quoted for."""
        due = self.counts["tokens due"]
        if (came := due - self.counts["tokens missing"]) >= _LEAST_SHARE_OF_ANSWERS * due:
            return None
        return (
            f"the server cuts answers: {came:,} of the {due:,} tokens asked for came; raise its "
            "limit on answers or, if it does not honour ignore_eos, use real prompts"
        )

    def unmeasured_tpot(self) -> str | None:
        """Set if nothing else fails the run, and answers in one piece may have missed the bound."""
        bounds = self._bounds
        if not bounds or self._matter(sum(each.ttft_ms > bounds.ttft_ms for each in self.timings)):
            return None
        pieces = [each for each in self._held() if each.is_one_piece]
        if not self._matter(sum(each.held_tpot_ms > bounds.tpot_ms for each in pieces)):
            return None
        return (
            f"{self._of_all(len(pieces))} came in one piece, so TPOT was not measured; "
            "does a proxy buffer the stream?"
        )

    def corrections(self) -> str:
        """Where these latencies differ from those that LoadGen takes from the same streams."""
        held = self._held()
        num_pieces = sum(each.is_one_piece for each in held)
        counted = {
            "came in one piece, so their TPOT was not measured: the figures give the most that it "
            "can have been. Does a proxy buffer the stream?": num_pieces,
            "had several tokens generated before the first one came, so their TPOT is that of the "
            "later tokens.": len(held) - num_pieces,
            "began with keep-alives, which LoadGen's log takes for the first token; these figures "
            "do not.": sum(each.had_keep_alives for each in self.timings),
        }
        return " ".join(
            f"{self._of_all(count)} {what}"
            for what, count in counted.items()
            if self._matter(count)
        )

    def _held(self) -> list[Timing]:
        return [each for each, tpot_ms in self._with_tpots() if tpot_ms != each.plain_tpot_ms]

    def _with_tpots(self) -> list[tuple[Timing, float]]:
        is_habit = 2 * sum(each.num_first_tokens > 1 for each in self.timings) > len(self.timings)
        least = 2 if is_habit else _MANY_TOKENS

        def tpot_ms(each: Timing) -> float:
            is_held = each.num_first_tokens >= least and each.held_tpot_ms > BURST_GAP_S * 1000
            return each.held_tpot_ms if is_held else each.plain_tpot_ms

        return [(each, tpot_ms(each)) for each in self.timings]

    def _matter(self, count: int) -> bool:
        """Whether so many answers reach the percentile that the bounds apply to."""
        bounds = self._bounds
        return bounds is not None and 100 * count > (100 - bounds.percentile) * len(self.timings)

    def _of_all(self, count: int) -> str:
        return f"{count:,} of {len(self.timings):,} answers"


def latency_stats(
    values_ms: Sequence[float], percentile: float, bound_ms: float = float("inf")
) -> LatencyStats | None:
    if not values_ms:
        return None
    ranked = sorted(values_ms)

    def at(percent: float) -> float:
        return ranked[int(len(ranked) * (percent / 100))]

    return LatencyStats(
        mean_ms=sum(ranked) / len(ranked),
        median_ms=at(50),
        p90_ms=at(90),
        p99_ms=at(99),
        max_ms=ranked[-1],
        at_percentile_ms=at(percentile),
        num_late=sum(value > bound_ms for value in ranked),
    )
