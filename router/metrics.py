"""Routers' and workers' counters, in Prometheus's text format."""

from collections.abc import Iterator
from itertools import accumulate

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from router.counters import Histogram
from router.traffic_metrics import traffic_metrics
from splitserve.runtime.messages import RouterStatus, StageTimes, WorkerStatus
from splitserve.traffic.verdict import traffic_of
from splitserve.traffic.window import OUTCOMES, Recent

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily

# For each field of a status: the metric's kind, name and meaning.
_OF_WORKERS: dict[str, tuple[_Family, str, str]] = {
    "in_flight": (_GAUGE, "worker_requests", "Requests in the worker"),
    "queued": (_GAUGE, "worker_queued_requests", "Requests waiting for a place in the batch"),
    "blocks_total": (_GAUGE, "kv_blocks", "KV blocks in the pool"),
    "blocks_free": (_GAUGE, "kv_blocks_free", "KV blocks that nothing holds"),
    "blocks_cached": (_GAUGE, "kv_blocks_cached", "Free KV blocks that keep a reusable prefix"),
    "host_blocks_total": (_GAUGE, "kv_host_blocks", "KV blocks that host memory can keep"),
    "host_blocks_cached": (_GAUGE, "kv_host_blocks_cached", "KV blocks that host memory keeps"),
    "leases": (_GAUGE, "leases", "Leases granted or claimed, and not yet released"),
    "transfers": (_GAUGE, "transfers_under_way", "KV reads that have not ended"),
    "kv_bytes_received": (_COUNTER, "transfer_bytes", "KV bytes read from prefill workers"),
    "transfer_s": (_COUNTER, "transfer_seconds", "Time in KV reads"),
    "transfers_done": (_COUNTER, "transfers", "KV reads that ended well"),
    "transfers_failed": (_COUNTER, "transfers_failed", "KV reads that were discarded"),
    "handoffs_refused": (_COUNTER, "handoffs_refused", "Hand-offs found stale or mismatched"),
    "leases_expired": (_COUNTER, "leases_expired", "Leases that nobody renewed"),
    "preemptions": (_COUNTER, "preemptions", "Sequences evicted for lack of KV blocks"),
    "prompt_tokens": (_COUNTER, "prompt_tokens", "Tokens of the prompts that ran here"),
    "cached_tokens": (_COUNTER, "cached_tokens", "Prompt tokens found in either tier"),
    "host_cached_tokens": (_COUNTER, "host_cached_tokens", "Prompt tokens loaded from the host"),
    "prefill_tokens": (_COUNTER, "prefill_tokens", "Prompt tokens computed or recomputed"),
    "generated_tokens": (_COUNTER, "generated_tokens", "Tokens sampled"),
    "step_s": (_COUNTER, "step_seconds", "Time in engine steps"),
}
_OF_ROUTERS: dict[str, tuple[_Family, str, str]] = {
    "in_flight": (_GAUGE, "requests", "Requests that wait or are being served"),
    "waiting": (_GAUGE, "waiting_requests", "Requests in the queue"),
    "queued_tokens": (_GAUGE, "queued_tokens", "Prompt tokens waiting for a first token"),
    "held_tokens": (_GAUGE, "held_tokens", "Tokens of the requests on decode workers"),
    "prefill_workers": (_GAUGE, "prefill_workers", "Usable prefill workers"),
    "decode_workers": (_GAUGE, "decode_workers", "Usable decode or aggregated workers"),
    "prefill_slowdown": (_GAUGE, "prefill_slowdown", "Prefill steps' time over the planned"),
    "decode_slowdown": (_GAUGE, "decode_slowdown", "Generating steps' time over the planned"),
    "arrivals": (_COUNTER, "arrived_requests", "Valid requests, also those then refused"),
    "arrived_prompt_tokens": (_COUNTER, "arrived_prompt_tokens", "Their prompts' tokens"),
    "completed": (_COUNTER, "completed_requests", "Requests that ran to their end"),
    "answer_tokens": (_COUNTER, "completed_answer_tokens", "Their answers' tokens"),
    "migrations": (_COUNTER, "migrations", "Moves of a request off a failed worker"),
    "local_prefills": (_COUNTER, "local_prefills", "Prompts that bypassed the prefill pool"),
}
_HISTOGRAMS = {
    "ttft": ("ttft_seconds", "To first token"),
    "tpot": ("tpot_seconds", "Per later token"),
    "prompt_tokens": ("request_prompt_tokens", "Of valid requests, also those then refused"),
    "answer_tokens": ("request_answer_tokens", "Of requests that ran to their end"),
}
_REASONS = ("ttft", "tpot", "queue_full", "held_off", "invalid", "unavailable")


class RouterMetrics(msgspec.Struct, frozen=True):
    status: RouterStatus
    ttft: Histogram
    tpot: Histogram
    checkpoint: str  # its path on the router's machine
    is_open: bool
    # In a rolling upgrade, an older router answers without these.
    prompt_tokens: Histogram | None = None
    answer_tokens: Histogram | None = None
    outcomes: dict[str, int] = {}
    recent: Recent | None = None


def render(workers: dict[int, WorkerStatus], routers: dict[int, RouterMetrics]) -> bytes:
    """Both are keyed by Dynamo's instance id."""

    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _worker_metrics(workers)
            by_name = {f"{key:x}": value for key, value in routers.items()}
            yield from _router_metrics(by_name)
            yield from _histograms(by_name)
            if traffic := traffic_of([each.recent for each in routers.values() if each.recent]):
                yield from traffic_metrics(traffic)

    return generate_latest(Snapshot())


def _worker_metrics(workers: dict[int, WorkerStatus]) -> Iterator[Metric]:
    states = _GAUGE("splitserve_worker_state", "Always 1", labels=("worker", "role", "state"))
    for instance_id, status in workers.items():
        states.add_metric((f"{instance_id:x}", status.role.value, status.state), 1)
    yield states
    for field, (kind, name, meaning) in _OF_WORKERS.items():
        family = kind(f"splitserve_{name}", meaning, labels=("worker", "role"))
        for instance_id, status in workers.items():
            if (value := getattr(status, field)) is not None:
                family.add_metric((f"{instance_id:x}", status.role.value), value)
        yield family


def _router_metrics(routers: dict[str, RouterMetrics]) -> Iterator[Metric]:
    yield _GAUGE("splitserve_routers", "Routers that answered", len(routers))
    for field, (kind, name, meaning) in _OF_ROUTERS.items():
        family = kind(f"splitserve_{name}", meaning, labels=("router",))
        for router, metrics in routers.items():
            if (value := getattr(metrics.status, field)) is not None:
                family.add_metric((router,), value)
        yield family
    refusals = _COUNTER("splitserve_refusals", "Requests refused", labels=("router", "reason"))
    stages = _COUNTER("splitserve_stage_seconds", "Time by stage", labels=("router", "stage"))
    outcomes = _COUNTER("splitserve_outcomes", "How requests ended", labels=("router", "outcome"))
    warnings = _GAUGE("splitserve_warnings", "Warnings that `status` shows", labels=("router",))
    refused = _GAUGE("splitserve_refused_workers", "Workers that differ", labels=("router",))
    for router, metrics in routers.items():
        warnings.add_metric((router,), len(metrics.status.warnings))
        refused.add_metric((router,), len(metrics.status.refused_workers))
        for reason in _REASONS:
            refusals.add_metric((router, reason), metrics.status.refusals.get(reason, 0))
        for outcome in OUTCOMES:
            outcomes.add_metric((router, outcome), metrics.outcomes.get(outcome, 0))
        for field in StageTimes.__struct_fields__ if metrics.status.stages else ():
            total_s = getattr(metrics.status.stages, field) / 1000
            stages.add_metric((router, field.removesuffix("_ms")), total_s)
    yield from (refusals, outcomes, warnings, refused, stages)


def _histograms(routers: dict[str, RouterMetrics]) -> Iterator[Metric]:
    for field, (name, meaning) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"splitserve_{name}", meaning, labels=("router",))
        for router, metrics in routers.items():
            if histogram := getattr(metrics, field):
                limits = [*map(str, map(float, histogram.limits)), "+Inf"]
                buckets = list(zip(limits, accumulate(histogram.counts), strict=True))
                family.add_metric((router,), buckets, histogram.total)
        yield family
