"""Judging a performance run. LoadGen's VALID is necessary, but it overlooks failures. Pure."""

from typing import Any, Literal

import msgspec

from deploy.backends import backend_of
from harness.mlperf import notes, rules
from harness.mlperf.job import ClientStats, LatencyStats
from harness.mlperf.logs import Latencies, Summary
from harness.mlperf.outcome import Outcome, outcome_of
from harness.models import PRESETS, bounds_of, with_prefix_caching
from harness.results import LoadPoint
from harness.workload.workload import Workload
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec


class Trial(LoadPoint, frozen=True, kw_only=True):
    """One run, judged. `qps` is the rate offered; in Offline or a closed loop, that achieved."""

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
    limited_by: str = ""  # eviction; else from the workers' counters, where they could be read
    wall_s: float = 0.0
    ttft_p90_ms: float | None = None
    ttft_max_ms: float | None = None
    tpot_p90_ms: float | None = None
    # Of the whole answer.
    latency_mean_ms: float | None = None
    latency_median_ms: float | None = None
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    num_refused: int = 0  # with HTTP 429 or 503
    # Answers within both bounds, a second: over the whole run, and among the queries of its
    # second half, which neither the idle start nor the drain at the end affects.
    goodput_qps: float | None = None
    steady_goodput_qps: float | None = None
    prefix_caching: bool = False
    process_died: bool = False  # one of the layout's, which made the trial fail

    @property
    def has_figures(self) -> bool:
        return self.outcome not in ("failed", "refused")

    @property
    def load(self) -> float:
        """What a search varies."""
        return self.sessions or self.qps

    @property
    def target_load(self) -> float:
        return self.sessions or self.target_qps

    def describe(self) -> str:
        word = "VALID" if self.valid else self.outcome
        load = load_in_words(self.qps, self)
        return f"{word} {load}, {self.tokens_per_s:,.1f} tokens/s ({self.reason})"

    def as_point(self) -> LoadPoint:
        return LoadPoint(**{name: getattr(self, name) for name in LoadPoint.__struct_fields__})


def load_in_words(qps: float, run: Spec | LoadPoint) -> str:
    if run.sessions:
        return f"with {run.sessions:,} session{'s' * (run.sessions > 1)}"
    return f"with {run.concurrency:,} in flight" if run.concurrency else f"at {qps:.4g} queries/s"


def caches_prefixes(spec: Spec) -> bool:
    """Whether the spec or its engine keys turn on prefix caching."""
    return bool(with_prefix_caching(spec, default=False).prefix_caching)


def departures(spec: Spec, workload: Workload, *, prefix_caching: bool = False) -> list[str]:
    """What makes a run differ from MLPerf's own. An official run has none."""
    bounds = bounds_of(spec)
    usual = bounds_of(Spec(model=spec.model, scenario=spec.scenario))
    kept = {
        "model": spec.model in PRESETS and backend_of(spec).runs_model,
        "data": workload.official,
        "bounds": spec.scenario == "offline" or bounds == usual,
        "run length": rules.run_rules(spec, workload).whole_passes,
        "seed": spec.seed == 0,
        "closed loop": not rules.num_clients(spec),
        "speculative decoding": spec.speculation is None,
        "prefix caching": not (prefix_caching or caches_prefixes(spec)),
    }
    return [name for name, is_kept in kept.items() if not is_kept]


def judge(
    spec: Spec,
    workload: Workload,
    qps: float,
    stats: ClientStats,
    summary: Summary | None,
    *,
    prefix_caching: bool = False,
    wall_s: float,
) -> Trial:
    """`summary` is None for a run that LoadGen did not issue, or did not see to its end."""
    bounds, is_offline = bounds_of(spec), spec.scenario == "offline"
    is_closed_loop = bool(rules.num_clients(spec))
    prefix_caching = prefix_caching or caches_prefixes(spec)
    late_ends = notes.on_late_ends(stats) if summary else []
    summary = None if late_ends else summary
    corrections = notes.on_corrections(stats)
    timed = None if corrections else summary
    ttft = _merged(stats.ttft, timed.ttft if timed else None, bounds)
    # LoadGen gives a one-token answer a negative TPOT, which spoils its statistics.
    tpot = _merged(stats.tpot, timed.tpot if timed and not stats.num_one_token else None, bounds)
    outcome, reason = outcome_of(spec, stats, summary, ttft, tpot)
    if summary:
        tokens_per_s, completed_qps = summary.tokens_per_s, summary.completed_qps
    else:
        span_s = _span_s(stats, spec)
        tokens_per_s, completed_qps = stats.num_tokens / span_s, stats.num_done / span_s
    saturation = notes.on_saturation(stats, None if is_offline else bounds)
    expects_hits = prefix_caching or (workload.states_sharing and spec.prefix_caching is None)
    irregular = [*notes.on_answers(stats, expects_hits=expects_hits), *late_ends]
    prefix_caching = prefix_caching or stats.num_cached > 0
    is_uncached = spec.prefix_caching is False and not prefix_caching
    replayed = [notes.REPLAYED] if rules.is_replayed(spec, workload) else []
    copied = notes.on_copies(workload) if spec.sessions else []
    ttft_share = ttft.at_percentile_ms / bounds.ttft_ms if ttft else 0.0
    tpot_share = tpot.at_percentile_ms / bounds.tpot_ms if tpot else 0.0
    figures = _fields("ttft", ttft) | _fields("tpot", tpot) | _fields("latency", stats.latency)
    if stats.ending == "finished" and not is_offline:
        figures |= _goodput(stats, stats.closed_s if spec.sessions else _whole_run_s(stats))
    lost_share = stats.num_lost_context / stats.num_done if stats.num_cached else 0.0
    is_evicting = outcome == "too slow" and 100 * lost_share > 100 - bounds.percentile
    eviction = notes.on_eviction(lost_share) if is_evicting else ""
    return Trial(
        valid=outcome == "valid",
        target_qps=completed_qps if is_closed_loop else qps,
        qps=completed_qps if is_offline or is_closed_loop else qps,
        concurrency=spec.concurrency,
        sessions=spec.sessions,
        tokens_per_s=tokens_per_s,
        ttft_max_ms=ttft.max_ms if ttft else None,
        ttft_at_percentile_ms=ttft.at_percentile_ms if ttft else None,
        tpot_at_percentile_ms=tpot.at_percentile_ms if tpot else None,
        num_queries=stats.num_issued,
        num_refused=stats.num_refused,
        outcome=outcome,
        reason=f"{reason}; {eviction}" if eviction else reason,
        notes=(
            *saturation,
            *corrections,
            *irregular,
            *notes.on_backlog(summary),
            *replayed,
            *copied,
        ),
        official=not (departures(spec, workload) or prefix_caching or irregular or replayed),
        prefix_caching=prefix_caching,
        cache_hit_rate=None if is_uncached else stats.cache_hit_rate,
        limited_by=eviction,
        saturated=bool(saturation),
        generator_cpu_share=stats.cpu_share,
        peak_streams=stats.peak_open,
        uncontended=stats.peak_open <= 1 or stats.mean_open < 0.3,
        pressure=max(ttft_share, tpot_share),
        tightest="TPOT" if tpot_share > ttft_share else "TTFT" if ttft else None,
        wall_s=wall_s,
        **figures,
    )


def _span_s(stats: ClientStats, spec: Spec) -> float:
    """The time that rates are taken over. LoadGen's ends when the last-issued query does."""
    if stats.ending != "finished":
        return stats.elapsed_s
    if spec.sessions:  # a window of the steady state
        return stats.closed_s
    if spec.concurrency or stats.num_done < stats.num_issued:
        return _whole_run_s(stats)
    return stats.last_issued_done_s


def _whole_run_s(stats: ClientStats) -> float:
    return max(stats.last_done_s, stats.last_issued_s, 1e-6)


def _goodput(stats: ClientStats, run_s: float) -> dict[str, Any]:
    half_s = stats.last_issued_s / 2
    return {
        "goodput_qps": stats.num_good / run_s,
        "steady_goodput_qps": stats.num_good_in_second_half / half_s if half_s else None,
    }


def _fields(metric: str, latencies: LatencyStats | None) -> dict[str, Any]:
    names = ("mean_ms", "median_ms", "p90_ms", "p99_ms") if latencies else ()
    return {f"{metric}_{name}": getattr(latencies, name) for name in names}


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
        median_ms=loadgens.p50_ms,
        p90_ms=loadgens.p90_ms,
        p99_ms=loadgens.p99_ms,
        at_percentile_ms=listed.get(bounds.percentile, ours.at_percentile_ms),
    )
