"""A simulated run's latencies, by LoadGen's definitions."""

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from harness.mlperf.rules import percentile_of
from harness.plan.simulator.queries import Queries
from harness.plan.simulator.run import Outcome
from harness.results import LoadPoint, Stages
from splitserve.config.deployment import Bounds


def with_latencies(
    point: LoadPoint, queries: Queries, outcome: Outcome, percentile: float
) -> LoadPoint:
    """For a run that refused nothing, and did not stop early."""
    outputs = queries.output_lens[queries.judged]
    ttft_ms, latency_ms = outcome.ttft_ms[queries.judged], outcome.latency_ms[queries.judged]
    queue_ms, prefill_ms, handoff_ms = (
        float(outcome.workers[total].sum()) / len(queries)
        for total in ("queue_ms", "prefill_ms", "handoff_ms")
    )
    point = structs.replace(
        point,
        ttft_p99_ms=percentile_of(ttft_ms, 99),
        ttft_mean_ms=float(ttft_ms.mean()),
        ttft_median_ms=float(np.median(ttft_ms)),
        ttft_at_percentile_ms=percentile_of(ttft_ms, percentile),
        stages=Stages(
            queue_ms=queue_ms,
            prefill_ms=prefill_ms - queue_ms,
            handoff_ms=handoff_ms,
            decode_ms=float(outcome.latency_ms.mean()) - prefill_ms - handoff_ms,
        ),
    )
    tpot_ms = (latency_ms - ttft_ms)[outputs > 1] / (outputs[outputs > 1] - 1)
    if not len(tpot_ms):
        return point
    return structs.replace(
        point,
        tpot_p99_ms=percentile_of(tpot_ms, 99),
        tpot_mean_ms=float(tpot_ms.mean()),
        tpot_median_ms=float(np.median(tpot_ms)),
        tpot_at_percentile_ms=percentile_of(tpot_ms, percentile),
    )


def is_on_time(queries: Queries, outcome: Outcome, bounds: Bounds) -> NDArray[np.bool_]:
    """Whether each query was served within both bounds."""
    most_ms = outcome.ttft_ms + bounds.tpot_ms * (queries.output_lens - 1)
    on_time: NDArray[np.bool_] = (outcome.ttft_ms <= bounds.ttft_ms) & (
        outcome.latency_ms <= most_ms
    )
    return on_time
