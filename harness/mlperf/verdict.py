"""Judging a performance run. LoadGen's VALID is necessary, but it overlooks failures. Pure."""

from typing import Literal

import msgspec

from harness.mlperf import rules
from harness.mlperf.job import ClientStats, LatencyStats
from harness.mlperf.logs import Latencies, Summary
from harness.models import PRESETS, bounds_of
from harness.results import LoadPoint
from harness.workload.workload import Workload
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec

Outcome = Literal["valid", "too slow", "too few queries", "too short", "failed", "refused"]

_SATURATED_CPU_SHARE = 0.85
_SATURATED_LAG_SHARE = 0.1  # of the TTFT bound
_KEPT_UP_SHARE = 0.75
_SMALLEST_LAG_MS = 20.0
_REPLAY_NOTE = (
    "Unofficial: LoadGen's arrivals are always Poisson, so the trace was replayed without it, "
    "and judged by its rules."
)


class Trial(LoadPoint, frozen=True, kw_only=True):
    """One run, judged. In Offline `qps` is the rate achieved; elsewhere, the rate offered."""

    format: int = 1
    target_qps: float  # what LoadGen was told
    outcome: Outcome
    reason: str
    notes: tuple[str, ...] = ()
    official: bool = False
    saturated: bool = False  # the load generator may have been the limit
    generator_cpu_share: float = 0.0  # of one core
    peak_streams: int = 0
    uncontended: bool = False  # requests hardly overlapped, so a lower rate would be no faster
    pressure: float = 0.0  # the larger of TTFT and TPOT, as a share of its bound
    tightest: Literal["TTFT", "TPOT"] | None = None  # which of the two that is
    limited_by: str = ""  # from the workers' counters, where they could be read
    wall_s: float = 0.0

    def describe(self) -> str:
        word = "VALID" if self.valid else self.outcome
        return (
            f"{word} at {self.qps:.4g} queries/s, {self.tokens_per_s:,.1f} tokens/s ({self.reason})"
        )

    def as_point(self) -> LoadPoint:
        return LoadPoint(**{name: getattr(self, name) for name in LoadPoint.__struct_fields__})


def departures(spec: Spec, workload: Workload) -> list[str]:
    """What makes a run differ from MLPerf's own. An official run has none."""
    bounds = bounds_of(spec)
    usual = bounds_of(Spec(model=spec.model, scenario=spec.scenario))
    kept = {
        "model": spec.model in PRESETS and spec.backend != "emulated",
        "data": workload.official,
        "bounds": spec.scenario == "offline" or bounds == usual,
        "run length": rules.run_rules(spec, workload).whole_passes,
        "seed": spec.seed == 0,
    }
    return [name for name, is_kept in kept.items() if not is_kept]


def judge(
    spec: Spec,
    workload: Workload,
    qps: float,
    stats: ClientStats,
    summary: Summary | None,
    *,
    wall_s: float,
) -> Trial:
    """`summary` is None for a run that was replayed or did not finish."""
    bounds, is_offline = bounds_of(spec), spec.scenario == "offline"
    ttft = _merged(stats.ttft, summary.ttft if summary else None, bounds)
    # LoadGen gives a one-token answer a negative TPOT, which spoils its statistics.
    trusts_tpot = summary is not None and not stats.num_one_token
    tpot = _merged(stats.tpot, summary.tpot if summary and trusts_tpot else None, bounds)
    outcome, reason = _outcome(spec, stats, summary, ttft, tpot)
    is_finished = stats.ending == "finished"
    if summary:
        tokens_per_s, completed_qps = summary.tokens_per_s, summary.completed_qps
    else:
        span_s = stats.last_issued_done_s if is_finished else stats.elapsed_s
        tokens_per_s, completed_qps = stats.num_tokens / span_s, stats.num_done / span_s
    saturation = _saturation(stats, None if is_offline else bounds)
    answer_notes = _answer_notes(stats)
    replayed = [_REPLAY_NOTE] if workload.arrivals_s is not None and not is_offline else []
    ttft_share = ttft.at_percentile_ms / bounds.ttft_ms if ttft else 0.0
    tpot_share = tpot.at_percentile_ms / bounds.tpot_ms if tpot else 0.0
    return Trial(
        valid=outcome == "valid",
        target_qps=qps,
        qps=completed_qps if is_offline else qps,
        tokens_per_s=tokens_per_s,
        ttft_p99_ms=ttft.p99_ms if ttft else None,
        tpot_p99_ms=tpot.p99_ms if tpot else None,
        ttft_mean_ms=ttft.mean_ms if ttft else None,
        tpot_mean_ms=tpot.mean_ms if tpot else None,
        ttft_at_percentile_ms=ttft.at_percentile_ms if ttft else None,
        tpot_at_percentile_ms=tpot.at_percentile_ms if tpot else None,
        num_queries=stats.num_issued,
        outcome=outcome,
        reason=reason,
        notes=(*saturation, *answer_notes, *_backlog(summary), *replayed),
        official=not (departures(spec, workload) or answer_notes or replayed),
        saturated=bool(saturation),
        generator_cpu_share=stats.cpu_share,
        peak_streams=stats.peak_open,
        uncontended=stats.peak_open <= 1 or stats.mean_open < 0.3,
        pressure=max(ttft_share, tpot_share),
        tightest="TPOT" if tpot_share > ttft_share else "TTFT" if ttft else None,
        wall_s=wall_s,
    )


def _merged(
    ours: LatencyStats | None, loadgens: Latencies | None, bounds: Bounds
) -> LatencyStats | None:
    """LoadGen's figures, wherever its summary has them."""
    if ours is None or loadgens is None:
        return ours
    listed = {50.0: loadgens.p50_ms, 90.0: loadgens.p90_ms, 99.0: loadgens.p99_ms}
    return msgspec.structs.replace(
        ours,
        mean_ms=loadgens.mean_ms,
        p99_ms=loadgens.p99_ms,
        at_percentile_ms=listed.get(bounds.percentile, ours.at_percentile_ms),
    )


def _outcome(
    spec: Spec,
    stats: ClientStats,
    summary: Summary | None,
    ttft: LatencyStats | None,
    tpot: LatencyStats | None,
) -> tuple[Outcome, str]:
    if stats.ending == "failed" or stats.ending == "refused":
        return stats.ending, stats.failure
    if summary and summary.num_errors > stats.num_one_token:
        return "failed", f"LoadGen logged {summary.num_errors} errors: see its detail log"
    if summary and stats.num_one_token == stats.num_done:
        return "refused", "no answer had two tokens, and LoadGen counts no shorter one"
    if summary and spec.scenario == "offline":
        if summary.valid:
            return "valid", f"{stats.num_done:,} samples in {stats.elapsed_s:.0f} s"
        took = f"it took {stats.elapsed_s:.1f} s of the {summary.min_duration_s:g} s required"
        return "too short", f"{took}: expect more than {summary.completed_qps:.3g} queries/s"
    bounds, count = bounds_of(spec), stats.num_issued
    latencies = [("TTFT", ttft, bounds.ttft_ms), ("TPOT", tpot, bounds.tpot_ms)]
    num_late, name, bound_ms, at_percentile_ms = max(
        ((each.num_late, name, ms, each.at_percentile_ms) for name, each, ms in latencies if each),
        key=lambda late: (late[0], late[3] / late[2]),
    )
    late = f"{name}: {num_late:,} of {count:,} queries over {bound_ms:g} ms"
    if stats.ending == "hopeless":
        return "too slow", f"{late}, so the run was stopped early"
    allowed = rules.max_late(count, bounds.percentile)
    if summary.valid if summary else allowed is not None and num_late <= allowed:
        return "valid", f"{name} p{bounds.percentile:g} {at_percentile_ms:,.0f} of {bound_ms:g} ms"
    if allowed is None and at_percentile_ms <= bound_ms:
        needed = rules.min_queries(0, bounds.percentile)
        return "too few queries", (
            f"too few queries: {count}, and VALID at p{bounds.percentile:g} needs {needed}; "
            "raise --min-queries, or lower --percentile"
        )
    return "too slow", f"{late}, where {allowed or 0} may be"


def _saturation(stats: ClientStats, bounds: Bounds | None) -> list[str]:
    lag_ms = max(_SMALLEST_LAG_MS, _SATURATED_LAG_SHARE * bounds.ttft_ms) if bounds else None
    if stats.cpu_share < _SATURATED_CPU_SHARE and (lag_ms is None or stats.lag_p99_ms < lag_ms):
        return []
    return [
        f"The load generator was saturated: it used {stats.cpu_share:.0%} of a core and ran "
        f"{stats.lag_p99_ms:.0f} ms behind at p99, so the server may be faster than measured. "
        "Give it a free core, or stream more tokens a chunk."
    ]


def _backlog(summary: Summary | None) -> list[str]:
    if not (summary and summary.valid and summary.scheduled_qps):
        return []
    if summary.completed_qps >= _KEPT_UP_SHARE * summary.scheduled_qps:
        return []
    return [
        f"Queries came at {summary.scheduled_qps:.3g} a second and were answered at "
        f"{summary.completed_qps:.3g}: the run is too short to show that the rate can be kept up. "
        "Raise --min-duration-s."
    ]


def _answer_notes(stats: ClientStats) -> list[str]:
    counted = {
        "had fewer than two tokens: they have no TPOT, and LoadGen logs an error for each and "
        "leaves it out of tokens/s": stats.num_one_token,
        "did not have the length asked for: does the endpoint honour ignore_eos?": (
            stats.num_wrong_length
        ),
        "used a cached prompt, which MLPerf forbids": stats.num_cached,
        "came with neither token ids nor usage, so a chunk was counted as one token": (
            stats.num_uncounted
        ),
    }
    return [
        f"{count:,} of {stats.num_done:,} answers {what}{'' if what.endswith('?') else '.'}"
        for what, count in counted.items()
        if count
    ]
