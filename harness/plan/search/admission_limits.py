"""A planned layout's admission limits, found by simulating its planned load and an overload."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from harness.plan.loads.load import Load
from harness.plan.loads.rate import DELIVERY_MS
from harness.plan.loads.run import Run
from harness.plan.pools import Groups, generating, with_generating
from harness.plan.simulator.latencies import is_on_time
from splitserve.config.deployment import AdmissionLimits, Bounds
from splitserve.policy.admission import FAST_DRAIN, SLOW_DRAIN, default_limits

OVERLOAD = 3.0
_CEILING_MARGIN = 1.25  # over the bound, or over the worst forecast at the planned rate
_BURST_MARGIN = 1.1  # over a trace's worst burst
# A measured rate comes with step costs that were wrong, so its forecasts are given more room.
_MEASURED_CEILING_FACTOR = 2.0
# An overload keeps latencies at the limits, and the host busy, so it needs room for jitter.
_TTFT_SHARE, _TPOT_SHARE, _OVERLOAD_DELIVERY_MS = 0.8, 0.995, 2 * DELIVERY_MS
_TTFT_LIMIT_SHARES = (0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.2)
# The TTFT limit that stays unless another is clearly better. It leaves room for a short stall.
_USUAL_TTFT_LIMIT_MS, _USUAL_TTFT_SHARES = 800.0, (0.4, 0.7)
# A short overload can flatter a high limit by a few tenths of a percent.
_LEAST_GAIN, _CLEAR_GAIN, _CLEAR_LOSS = 0.004, 0.015, 0.03  # of the planned rate
# An overload lasts several requests' lives. Waves take longer to build, and get it if it is cheap.
_OVERLOAD_LIVES, _WAVE_LIVES, _FEWEST_ADMITTED, _CHEAP_ADMITTED = 4, 20, 2000, 10_000
_LATE_PENALTY = 2  # admitting a request that will be late is worse than refusing it
_MOST_WORKERS = 16  # limits do not depend on the number of workers, so a larger layout is shrunk
_MOST_OBSERVED = 100_000


def with_admission(load: Load, run: Run) -> Groups:
    """The run's groups, with limits that admit its load. An invalid rate has none to admit."""
    limits = structs.replace(default_limits(load.bounds), answer_tokens=load.request.decodes + 1)
    if run.max_in_flight:
        return _with_limits(run.groups, structs.replace(limits, concurrency=run.max_in_flight))
    if not run.valid:
        return run.groups
    limits = structs.replace(limits, qps=run.qps)
    if load.workload.arrivals_s is not None:
        limits = _with_room_for_bursts(limits, run.queries.arrivals_ms)
    forecasts_ms = _forecasts_ms(load, run, limits)
    worst_ttft_ms, worst_tpot_ms = forecasts_ms.max(axis=0).tolist()
    limits = structs.replace(
        limits,
        ttft_ceiling_ms=_CEILING_MARGIN * max(worst_ttft_ms, load.bounds.ttft_ms),
        tpot_ceiling_ms=_CEILING_MARGIN * max(worst_tpot_ms, load.bounds.tpot_ms),
    )
    found = OverloadSearch(load, run, limits).best_limits(forecasts_ms[:, 1])
    return _with_limits(run.groups, found)


def with_measured_load(
    groups: Groups, bounds: Bounds, *, qps: float = 0.0, concurrency: int = 0
) -> Groups:
    """These groups, admitting a load that was measured to be valid instead of the planned one."""
    limits = generating(groups).admission or default_limits(bounds)
    limits = structs.replace(
        limits,
        qps=qps,
        concurrency=concurrency,
        ttft_ceiling_ms=_MEASURED_CEILING_FACTOR * max(limits.ttft_ceiling_ms, bounds.ttft_ms),
        tpot_ceiling_ms=_MEASURED_CEILING_FACTOR * max(limits.tpot_ceiling_ms, bounds.tpot_ms),
    )
    return _with_limits(groups, limits)


class OverloadSearch:
    """Raise each limit for as long as that serves more requests on time than it makes late."""

    def __init__(self, load: Load, planned: Run, limits: AdmissionLimits) -> None:
        self._load = load
        self._bounds = bounds = load.bounds
        self._strict_bounds = Bounds(_TTFT_SHARE * bounds.ttft_ms, _TPOT_SHARE * bounds.tpot_ms)
        self._groups, share = _shrunk(planned.groups)
        self._planned_limits, qps = limits, share * planned.qps
        life_s = float(planned.outcome.latency_ms.mean()) / 1000
        cheap = min(_WAVE_LIVES * life_s * qps, _CHEAP_ADMITTED)
        self._num_planned = max(_FEWEST_ADMITTED, _OVERLOAD_LIVES * life_s * qps, cheap)
        self._queries = load.queries(
            self._groups, OVERLOAD * qps, int(OVERLOAD * self._num_planned)
        )
        self._qps = qps
        self._scores: dict[tuple[float, float], float] = {}

    def best_limits(self, planned_tpot_ms: NDArray[np.float64]) -> AdmissionLimits:
        """`planned_tpot_ms` has the TPOT forecasts at the planned rate, which place its limit."""
        ttfts_ms = [share * self._bounds.ttft_ms for share in _TTFT_LIMIT_SHARES]
        tpots_ms = _tpot_limits_ms(planned_tpot_ms, self._planned_limits.tpot_ceiling_ms)
        least_ms, most_ms = (share * self._bounds.ttft_ms for share in _USUAL_TTFT_SHARES)
        ttft_ms = min(max(_USUAL_TTFT_LIMIT_MS, least_ms), most_ms)
        _, tpot_ms = self._best((ttft_ms, each) for each in tpots_ms)
        other_ms, _ = self._best((each, tpot_ms) for each in ttfts_ms)
        if self._scores[other_ms, tpot_ms] > self._scores[ttft_ms, tpot_ms] + _CLEAR_GAIN:
            ttft_ms = other_ms
        place = tpots_ms.index(tpot_ms)
        lower_ms, upper_ms = (
            tpots_ms[max(place - 1, 0)],
            tpots_ms[min(place + 1, len(tpots_ms) - 1)],
        )
        finer_ms = np.interp((-0.5, 0, 0.33, 0.67, 1), (-1, 0, 1), (lower_ms, tpot_ms, upper_ms))
        _, tpot_ms = self._best((ttft_ms, each) for each in finer_ms.tolist())
        return structs.replace(self._planned_limits, ttft_limit_ms=ttft_ms, tpot_limit_ms=tpot_ms)

    def _best(self, rising: Iterable[tuple[float, float]]) -> tuple[float, float]:
        """The lowest of these pairs of limits that no higher one beats."""
        best, best_score = (0.0, 0.0), -math.inf
        for pair in rising:
            if pair not in self._scores:
                self._scores[pair] = self._score(*pair)
            if self._scores[pair] > best_score + _LEAST_GAIN:
                best, best_score = pair, self._scores[pair]
            elif self._scores[pair] < best_score - _CLEAR_LOSS:
                break
        return best

    def _score(self, ttft_ms: float, tpot_ms: float) -> float:
        limits = structs.replace(
            self._planned_limits, qps=self._qps, ttft_limit_ms=ttft_ms, tpot_limit_ms=tpot_ms
        )
        outcome = self._load.simulate(
            self._groups,
            self._queries,
            admission=limits,
            delivery_ms=_OVERLOAD_DELIVERY_MS,
        )
        num_on_time = int(is_on_time(self._queries, outcome, self._strict_bounds).sum())
        num_late = int(np.isfinite(outcome.ttft_ms).sum()) - num_on_time
        return (num_on_time - _LATE_PENALTY * num_late) / self._num_planned


def _with_limits(groups: Groups, limits: AdmissionLimits) -> Groups:
    return with_generating(groups, admission=limits)


def _with_room_for_bursts(
    limits: AdmissionLimits, arrivals_ms: NDArray[np.float64]
) -> AdmissionLimits:
    def fullest(drain: float) -> float:
        ahead = np.arange(len(arrivals_ms)) - drain * limits.qps * arrivals_ms / 1000
        return _BURST_MARGIN * (1 + float((ahead - np.minimum.accumulate(ahead)).max()))

    return structs.replace(
        limits,
        slow_burst=max(limits.slow_burst, fullest(SLOW_DRAIN)),
        fast_burst=max(limits.fast_burst, fullest(FAST_DRAIN)),
    )


def _forecasts_ms(load: Load, run: Run, limits: AdmissionLimits) -> NDArray[np.float64]:
    """What admission forecasts for each query of the planned run, if it refuses none."""
    queries = run.queries
    if (
        limits.slow_burst == default_limits(load.bounds).slow_burst
    ):  # no part is busier than the rest
        life_s = float(run.outcome.latency_ms.mean()) / 1000
        count = max(_MOST_OBSERVED, int(_OVERLOAD_LIVES * life_s * run.qps))
        queries = queries.first(count)
    admits_all = structs.replace(limits, concurrency=len(queries.arrivals_ms))
    return load.simulate(run.groups, queries, admission=admits_all).forecasts_ms


def _tpot_limits_ms(planned_ms: NDArray[np.float64], ceiling_ms: float) -> list[float]:
    """Limits to try: through the forecasts at the planned rate, and then far beyond them."""
    within = np.quantile(planned_ms[len(planned_ms) // 4 :], (0.1, 0.5, 0.9, 0.999))
    beyond = within[-1] + (ceiling_ms - within[-1]) * np.array([0.03, 0.1, 0.25, 0.5, 1])
    return sorted({float(each) for each in (*within, *beyond)})


def _shrunk(groups: Groups) -> tuple[Groups, float]:
    """Pools of few enough workers, and the share of the whole layout's rate that they serve."""
    counts = np.array([group.pool.count for group in groups])
    if counts.sum() <= _MOST_WORKERS:
        return groups, 1.0
    # The pools' ratio decides which of them is the limit, so it must stay.
    totals = range(_MOST_WORKERS // 2, _MOST_WORKERS + 1)
    options = [np.maximum(np.rint(counts * total / counts.sum()), 1) for total in totals]
    best = min(options, key=lambda each: float(np.ptp(np.log(each / counts))))
    shrunk = tuple(
        structs.replace(group, pool=structs.replace(group.pool, count=int(count)))
        for group, count in zip(groups, best, strict=True)
    )
    return shrunk, float((best / counts).min())
