"""From the routers' windows to one verdict, which `status` and `/metrics` both show."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import msgspec

from splitserve.config.deployment import Bounds
from splitserve.traffic.window import MISSES, OUTCOMES, SLICE_S, Figures, Recent, Tally, summed

CAUSES = (
    "prefill_workers_missing",
    "decode_workers_missing",
    "more_load",
    "bursts",
    "more_clients",
    "longer_prompts",
    "longer_answers",
    "fewer_hits",
    "prefill_slower",
    "decode_slower",
)
_USUAL_PERCENTILE = 99.0  # without bounds, the share that must be answered at all
_NOTABLE = 1.1  # a mean that is nearer to the plan's than this is not worth naming


class Traffic(msgspec.Struct, frozen=True, kw_only=True):
    window_s: float
    bounds: Bounds | None
    outcomes: dict[str, int]  # of the requests that ended
    within_bounds: float | None  # their share that was answered within both bounds
    # By percentile, to two figures, of the requests that got tokens.
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    seen: Figures
    planned: Figures
    missed: bool
    causes: tuple[str, ...]  # of `CAUSES`; none unless missed


def traffic_of(recents: Sequence[Recent]) -> Traffic | None:
    """As in the plan and in MLPerf, each bound may by itself be missed by the percentile's rest."""
    if not recents:
        return None
    bounds, planned = recents[0].bounds, recents[0].planned
    tally, window_s = summed(each.tally for each in recents), max(r.window_s for r in recents)
    sums, num_ended = tally.sums, sum(tally.outcomes.values())
    seen = Figures(
        qps=sum(tally.arrival_slices.values()) / window_s,
        peak_qps=max(tally.arrival_slices.values(), default=0) / min(SLICE_S, window_s),
        in_flight=sum(each.in_flight for each in recents),
        prompt_tokens=_ratio(sums["prompt_tokens"], sums["prompts"]),
        answer_tokens=_ratio(sums["answer_tokens"], sums["answers"]),
        hit_rate=_ratio(sums["cached_tokens"], sums["looked_up_tokens"]),
        prefill_workers=_fewest(tally.prefill_workers) if planned.prefill_workers else None,
        decode_workers=_fewest(tally.decode_workers),
        prefill_slowdown=max(filter(None, (r.prefill_slowdown for r in recents)), default=None),
        decode_slowdown=max(filter(None, (r.decode_slowdown for r in recents)), default=None),
    )
    percentile = bounds.percentile if bounds else _USUAL_PERCENTILE
    missed = num_ended - _most_missed(tally) < _rank(percentile, num_ended)
    return Traffic(
        window_s=window_s,
        bounds=bounds,
        outcomes={name: tally.outcomes[name] for name in OUTCOMES},
        within_bounds=_ratio(tally.outcomes["within"], num_ended),
        ttft_ms=_percentiles(tally.ttft_ms, percentile),
        tpot_ms=_percentiles(tally.tpot_ms, percentile),
        seen=seen,
        planned=planned,
        missed=missed,
        causes=tuple(_causes(seen, planned)) if missed else (),
    )


def _causes(seen: Figures, planned: Figures) -> Iterator[str]:
    """The planned rate is the most that keeps the bounds, so any more is a cause."""
    if _exceeds(planned.prefill_workers, seen.prefill_workers):
        yield "prefill_workers_missing"
    if _exceeds(planned.decode_workers, seen.decode_workers):
        yield "decode_workers_missing"
    if _exceeds(seen.qps, planned.qps):
        yield "more_load"
    # The plan allows for Poisson arrivals, so a burst is three standard deviations above them.
    elif (qps := planned.qps) and _exceeds(seen.peak_qps, qps + 3 * math.sqrt(qps / SLICE_S)):
        yield "bursts"
    if _exceeds(seen.in_flight, planned.in_flight):
        yield "more_clients"
    if _exceeds(seen.prompt_tokens, planned.prompt_tokens, _NOTABLE):
        yield "longer_prompts"
    if _exceeds(seen.answer_tokens, planned.answer_tokens, _NOTABLE):
        yield "longer_answers"
    if _exceeds(_computed_share(seen), _computed_share(planned), _NOTABLE):
        yield "fewer_hits"
    if _exceeds(seen.prefill_slowdown, _NOTABLE):
        yield "prefill_slower"
    if _exceeds(seen.decode_slowdown, _NOTABLE):
        yield "decode_slower"


def _exceeds(value: float | None, other: float | None, factor: float = 1) -> bool:
    return value is not None and other is not None and value > factor * other


def _computed_share(figures: Figures) -> float | None:
    return None if figures.hit_rate is None else 1 - figures.hit_rate


def _most_missed(tally: Tally) -> int:
    return max(sum(tally.outcomes[name] for name in names) for names in MISSES.values())


def _rank(percentile: float, count: int) -> int:
    return math.ceil(round(percentile * count / 100, 6))


def _percentiles(counts: dict[str, int], own: float) -> dict[str, float]:
    values = sorted(counts, key=float)
    ranks = list(accumulate(counts[value] for value in values))
    return {
        f"{percentile:g}": float(values[bisect_left(ranks, _rank(percentile, ranks[-1]))])
        for percentile in sorted({50, 90, 99, own} if values else ())
    }


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _fewest(counts: dict[str, int]) -> int | None:
    return min(map(int, counts), default=None)
