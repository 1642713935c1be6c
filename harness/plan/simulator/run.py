"""Serve given queries with given workers, on a virtual clock."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator.events import World, run
from harness.plan.simulator.state import (
    NONE,
    NUM_BUCKETS,
    NUM_QUEUES,
    QUEUE,
    REQUEST,
    WORKER,
)
from splitserve.config.deployment import Bounds, WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.routing import pace_of
from splitserve.policy.step_costs import StepCosts

_COSTS = (
    "prefill_step_ms",
    "prefill_token_ms",
    "pair_ms",
    "decode_ms",
    "context_token_ms",
    "request_ms",
    "transfer_base_ms",
    "transfer_token_ms",
)


@dataclass(frozen=True)
class Queries:
    arrivals_ms: NDArray[np.float64]
    prompt_lens: NDArray[np.int32]
    output_lens: NDArray[np.int32]


@dataclass(frozen=True)
class Outcome:
    ttft_ms: NDArray[np.float64]  # one for each query, from its scheduled arrival
    latency_ms: NDArray[np.float64]
    workers: NDArray[np.void]  # each worker's totals, as in `state.WORKER`
    last_sent_ms: float
    num_late_ttft: int
    num_late_tpot: int


def simulate(
    groups: tuple[WorkerGroup, ...],
    bounds: Bounds,
    queries: Queries,
    max_in_flight: int | None = None,
    max_late: int | None = None,
) -> Outcome:
    """With `max_in_flight`, the client holds further queries back, as it does in Offline.

    Once more than `max_late` queries have missed one bound the run stops, and only its counts of
    late queries mean anything.
    """
    num_queries = len(queries.arrivals_ms)
    workers = np.concatenate([_workers(group, index) for index, group in enumerate(groups)])
    num_workers = len(workers)
    num_timers = 1 << (2 * num_workers - 1).bit_length()
    soonest = np.zeros(2 * num_timers, np.int64)
    soonest[num_timers:] = np.arange(num_timers)
    for node in reversed(range(1, num_timers)):
        soonest[node] = soonest[2 * node]
    token_counts = np.arange(max(group.engine.max_num_tokens for group in groups) + 1.0)
    paces = [pace_of(_costs(group), group.engine.max_num_tokens) for group in groups]
    num_prefill = groups[0].pool.count if len(groups) > 1 else 0
    world = World(
        arrivals_ms=queries.arrivals_ms,
        prompt_lens=queries.prompt_lens,
        output_lens=queries.output_lens,
        ttft_ms=np.empty(num_queries),
        latency_ms=np.empty(num_queries),
        max_in_flight=max_in_flight or num_queries,
        num_late=np.zeros(2, np.int64),
        max_late=num_queries if max_late is None else max_late,
        requests=np.empty(num_queries, REQUEST),  # only as many are touched as are ever in flight
        free_slots=np.empty(num_queries, np.int64),
        workers=workers,
        queues=np.full((num_workers, NUM_QUEUES), NONE, QUEUE),
        growers=np.zeros((num_workers, workers["block_size"].max()), np.int64),
        buckets=np.full((num_workers, NUM_BUCKETS), NONE, np.int64),
        dense_ms=np.stack([_costs(group).dense_ms_at(token_counts) for group in groups]),
        times=np.full(num_timers, np.inf),
        soonest=soonest,
        num_prefill=num_prefill,
        is_hybrid=num_prefill > 0 and groups[-1].pool.role is Role.AGGREGATED,
        queued=np.zeros(num_workers, np.int64),
        held=np.zeros(num_workers, np.int64),
        remote=paces[0],
        local=paces[-1],
        ttft_bound_ms=float(bounds.ttft_ms),
        tpot_bound_ms=float(bounds.tpot_ms),
    )
    last_sent_ms = run(world)
    return Outcome(world.ttft_ms, world.latency_ms, workers, last_sent_ms, *world.num_late.tolist())


def _costs(group: WorkerGroup) -> StepCosts:
    assert group.costs is not None
    return group.costs


def _workers(group: WorkerGroup, index: int) -> NDArray[np.void]:
    engine = group.engine
    workers = np.zeros(group.pool.count, WORKER)
    workers["pool"] = index
    workers["only_prefills"] = group.pool.role is Role.PREFILL
    workers["max_batch_size"] = min(engine.max_batch_size, engine.max_num_tokens)
    workers["max_num_tokens"] = engine.max_num_tokens
    workers["block_size"] = engine.block_size
    workers["free_blocks"] = engine.num_blocks
    workers["newest"] = workers["unfinished"] = NONE
    for name in _COSTS:
        workers[name] = getattr(_costs(group), name)
    return workers
