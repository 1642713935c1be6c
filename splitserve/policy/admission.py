"""Whether to admit a request: the one rule of the planner, the simulator and the router. Pure.

Load within the plan is never refused. An overload begins when arrivals run ahead of the planned
rate by more than chance explains, or when a latency forecast passes its ceiling. While it lasts, a
request is refused if a forecast is above its limit. Forecasts are for the average request, so that
long requests are refused no more often than short ones.

The simulator compiles `decide` and what it calls, with records in place of the Python objects.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from splitserve.config.deployment import AdmissionLimits, Bounds, Deployment
from splitserve.errors import Overloaded
from splitserve.policy.forecast import (
    Backlog,
    capacity_of,
    dense_table_ms,
    latencies_ms,
    prefill_pool_ttft_ms,
)

ADMIT, REFUSE_TTFT, REFUSE_TPOT = range(3)

# Two leaky buckets drain at these multiples of the planned rate. The fast one sees a large
# overload within tens of requests, and the slow one sees a small one. With the usual depths,
# Poisson arrivals at the planned rate fill either less than once in a million requests.
SLOW_DRAIN, FAST_DRAIN = 1.1, 1.75
OVERLOAD_HOLD_MS = 10_000.0  # an overload ends this long after its last sign
# A refusal prolongs it by so many arrivals, so that a few refusals cannot keep it going.
_HOLD_ARRIVALS = 20
_MEAN_OVER = 128.0  # requests
_HELD_WINDOWS = 8  # a mean over several answers, since following their ages would make waves
# Where not even an idle worker is within a limit, refusing cannot meet it. This much may be added.
_HOPELESS_MARGIN = 1.25
# A measured slowdown this near 1 is noise, which would move the limit of a flat step curve far.
_SLOWDOWN_NOISE = 0.04


@dataclass(slots=True)
class AdmissionState:
    """What the rule remembers. All are floats, and start at 0."""

    now_ms: float = 0.0
    num_offered: float = 0.0
    slow_level: float = 0.0
    fast_level: float = 0.0
    overload_left_ms: float = 0.0
    # The mean request, admitted or not.
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0  # of the prompt, which need no computing
    common_tokens: float = 0.0  # of the prompt, which every generating worker has already
    max_tokens: float = 0.0
    answer_tokens: float = 0.0
    extra_held: float = 0.0  # tokens that it holds, beyond its prompt and half its answer
    gap_ms: float = 0.0  # since the one before
    last_prompt_tokens: float = 0.0
    last_cached_tokens: float = 0.0
    last_common_tokens: float = 0.0
    last_max_tokens: float = 0.0
    # Uncached tokens given to the generating pool, averaged over half an answer's time.
    local_tokens_per_ms: float = 0.0
    window_ms: float = 0.0
    # The last forecasts.
    ttft_ms: float = 0.0
    tpot_ms: float = 0.0


def default_limits(bounds: Bounds) -> AdmissionLimits:
    """With no planned load, every request is judged by its forecast, less a margin for error."""
    ttft_ms, tpot_ms = 0.8 * bounds.ttft_ms, 0.98 * bounds.tpot_ms
    return AdmissionLimits(
        ttft_limit_ms=ttft_ms,
        tpot_limit_ms=tpot_ms,
        ttft_ceiling_ms=ttft_ms,
        tpot_ceiling_ms=tpot_ms,
    )


def record_offer(
    state: Any,
    limits: Any,
    tpot_bound_ms: float,
    replicas: float,
    backlog: Backlog,
    now_ms: float,
    prompt_tokens: int,
    max_tokens: int,
    hits: tuple[int, int] = (0, 0),
) -> None:
    """Count an arrival. `replicas` is how much of the planned layout this router has to itself.

    `hits` are those of `routing.expected_hits`.
    """
    passed_ms, state.now_ms = max(now_ms - state.now_ms, 0.0), now_ms
    # A request enters the means when the next comes, or its own size would tip a close verdict.
    if not state.num_offered:
        state.last_prompt_tokens, state.last_max_tokens = prompt_tokens, max_tokens
        state.last_cached_tokens, state.last_common_tokens = hits
    weight = 1 / min(max(state.num_offered, 1.0), _MEAN_OVER)
    state.prompt_tokens += weight * (max(state.last_prompt_tokens, 1.0) - state.prompt_tokens)
    state.cached_tokens += weight * (state.last_cached_tokens - state.cached_tokens)
    state.common_tokens += weight * (state.last_common_tokens - state.common_tokens)
    state.max_tokens += weight * (state.last_max_tokens - state.max_tokens)
    state.gap_ms += weight * (min(passed_ms, OVERLOAD_HOLD_MS) - state.gap_ms)
    state.last_prompt_tokens, state.last_max_tokens = prompt_tokens, max_tokens
    state.last_cached_tokens, state.last_common_tokens = hits
    state.num_offered += 1
    state.answer_tokens = max(min(state.max_tokens, limits.answer_tokens), 1.0)
    state.window_ms = state.answer_tokens * tpot_bound_ms / 2
    state.local_tokens_per_ms *= math.exp(-passed_ms / state.window_ms)
    kept = math.exp(-passed_ms / (_HELD_WINDOWS * state.window_ms))
    usual_held = state.prompt_tokens + state.answer_tokens / 2
    state.extra_held = kept * state.extra_held + (1 - kept) * max(
        backlog.held_per_request - usual_held, 0.0
    )

    planned = limits.qps * replicas * passed_ms / 1000
    slow_depth = limits.slow_burst * max(replicas, 1.0)
    fast_depth = limits.fast_burst * max(replicas, 1.0)
    state.slow_level = min(max(state.slow_level - SLOW_DRAIN * planned, 0.0) + 1, slow_depth)
    state.fast_level = min(max(state.fast_level - FAST_DRAIN * planned, 0.0) + 1, fast_depth)
    state.overload_left_ms = max(state.overload_left_ms - passed_ms, 0.0)
    if state.slow_level == slow_depth or state.fast_level == fast_depth:
        state.overload_left_ms = OVERLOAD_HOLD_MS


def record_local_prefill(state: Any, uncached_tokens: int) -> None:
    state.local_tokens_per_ms += uncached_tokens / state.window_ms


def forecast_ms(state: Any, prefill: Any, decode: Any, backlog: Backlog) -> tuple[float, float]:
    """`prefill` and `decode` are each a pool's capacity, cost terms and dense table."""
    remote_ms = math.inf
    if backlog.num_prefill_workers:
        remote_ms = prefill_pool_ttft_ms(prefill[0], prefill[1], prefill[2], backlog, state)
    return latencies_ms(decode[0], decode[1], decode[2], backlog, state, remote_ms)


def decide(
    state: Any, limits: Any, replicas: float, prefill: Any, decode: Any, backlog: Backlog
) -> int:
    """The verdict on the arrival that `record_offer` has just counted."""
    ttft_ms, tpot_ms = forecast_ms(state, prefill, decode, backlog)
    state.ttft_ms, state.tpot_ms = ttft_ms, tpot_ms
    if backlog.in_flight < max(limits.concurrency * replicas, 1.0):
        return ADMIT
    if ttft_ms > limits.ttft_ceiling_ms or tpot_ms > limits.tpot_ceiling_ms:
        state.overload_left_ms = OVERLOAD_HOLD_MS
    is_within = ttft_ms <= limits.ttft_limit_ms and tpot_ms <= limits.tpot_limit_ms
    if is_within or not state.overload_left_ms:
        return ADMIT

    idle = Backlog(
        backlog.num_prefill_workers,
        backlog.num_decode_workers,
        0,
        0,
        0,
        0.0,
        backlog.prefill_slowdown,
        backlog.decode_slowdown,
    )
    local_tokens_per_ms, state.local_tokens_per_ms = state.local_tokens_per_ms, 0.0
    idle_ttft_ms, idle_tpot_ms = forecast_ms(state, prefill, decode, idle)
    state.local_tokens_per_ms = local_tokens_per_ms
    verdict = ADMIT
    if ttft_ms > reachable_ms(limits.ttft_limit_ms, idle_ttft_ms):
        verdict = REFUSE_TTFT
    elif tpot_ms > reachable_ms(limits.tpot_limit_ms, idle_tpot_ms):
        verdict = REFUSE_TPOT
    if verdict != ADMIT:
        left_ms = state.overload_left_ms + _HOLD_ARRIVALS * state.gap_ms
        state.overload_left_ms = min(left_ms, OVERLOAD_HOLD_MS)
    return verdict


def reachable_ms(limit_ms: float, idle_ms: float) -> float:
    return limit_ms if idle_ms < limit_ms else _HOPELESS_MARGIN * idle_ms


class WorkerLoad(Protocol):
    @property
    def queued(self) -> int: ...
    @property
    def held(self) -> int: ...
    @property
    def in_flight(self) -> int: ...


class PoolLoad(NamedTuple):
    loads: Sequence[WorkerLoad]  # of the usable workers, from every router
    slowdown: float = 1.0  # of their recent steps, against the step-cost table


class Admission:
    """The rule as a router applies it to one deployment."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._state = AdmissionState()
        groups, bounds = deployment.groups, deployment.bounds
        self._limits = None
        if bounds and all(group.costs for group in groups):
            self._limits = groups[-1].admission or default_limits(bounds)
            self._pools = [(capacity_of(g), g.costs, dense_table_ms(g)) for g in groups]

    def check(
        self,
        now_s: float,
        prompt_tokens: int,
        max_tokens: int,
        prefill: PoolLoad,
        decode: PoolLoad,
        in_flight: int = 0,
        num_routers: int = 1,
        hits: tuple[int, int] = (0, 0),
    ) -> None:
        """Raise Overloaded, or admit. `in_flight` also counts requests that no worker has yet."""
        deployment, limits, bounds = self._deployment, self._limits, self._deployment.bounds
        if deployment.benchmark:
            return
        backlog, group = _backlog(prefill, decode, in_flight), deployment.groups[-1]
        replicas = backlog.num_decode_workers / group.pool.count
        if len(deployment.groups) > 1:
            replicas = min(replicas, backlog.num_prefill_workers / deployment.groups[0].pool.count)
        if limits and bounds:
            share, now_ms = replicas / num_routers, 1000 * now_s
            record_offer(
                self._state,
                limits,
                bounds.tpot_ms,
                share,
                backlog,
                now_ms,
                prompt_tokens,
                max_tokens,
                hits,
            )
        room = (group.engine.max_batch_size + deployment.max_queued) * max(len(decode.loads), 1)
        if backlog.in_flight >= max(room, limits.concurrency * replicas if limits else 0):
            raise Overloaded("queue_full", f"the queue is full, with {backlog.in_flight} requests")
        if not (limits and bounds and decode.loads):
            return
        verdict = decide(self._state, limits, replicas, self._pools[0], self._pools[-1], backlog)
        if verdict == REFUSE_TTFT:
            raise _too_slow("ttft", self._state.ttft_ms, bounds.ttft_ms)
        if verdict == REFUSE_TPOT:
            raise _too_slow("tpot", self._state.tpot_ms, bounds.tpot_ms)

    def record_local_prefill(self, uncached_tokens: int, num_routers: int = 1) -> None:
        """A generating worker has been sent a prompt to compute. Other routers are like this."""
        if self._state.window_ms:
            record_local_prefill(self._state, uncached_tokens * num_routers)


def _backlog(prefill: PoolLoad, decode: PoolLoad, in_flight: int) -> Backlog:
    generating = sum(load.in_flight for load in decode.loads)
    return Backlog(
        num_prefill_workers=len(prefill.loads),
        num_decode_workers=len(decode.loads),
        prefill_queued=min((load.queued for load in prefill.loads), default=0),
        decode_queued=min((load.queued for load in decode.loads), default=0),
        in_flight=max(in_flight, generating + sum(load.in_flight for load in prefill.loads)),
        held_per_request=sum(load.held for load in decode.loads) / max(generating, 1),
        prefill_slowdown=_without_noise(prefill.slowdown),
        decode_slowdown=_without_noise(decode.slowdown),
    )


def _without_noise(slowdown: float) -> float:
    return 1.0 if abs(slowdown - 1) <= _SLOWDOWN_NOISE else slowdown


def _too_slow(reason: str, forecast_ms: float, bound_ms: float) -> Overloaded:
    return Overloaded(
        reason,
        f"at this load {reason.upper()} would be about {forecast_ms:,.0f} ms, "
        f"which puts the bound of {bound_ms:,g} ms at risk",
    )
