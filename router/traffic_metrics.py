"""The verdict on the last minute, as gauges of the whole deployment."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric

from splitserve.traffic.verdict import CAUSES, Traffic

_FIGURES = {
    "qps": "Requests a second, also those refused",
    "peak_qps": "Requests a second in the busiest 5 s",
    "in_flight": "Requests that wait or are being served",
    "prompt_tokens": "Mean tokens of a prompt",
    "answer_tokens": "Mean tokens of an answer",
    "hit_rate": "Share of prompt tokens found in a cache",
    "prefill_workers": "Fewest usable prefill workers",
    "decode_workers": "Fewest usable decode or aggregated workers",
    "prefill_slowdown": "Prefill steps' time over the planned",
    "decode_slowdown": "Generating steps' time over the planned",
}


def traffic_metrics(traffic: Traffic) -> Iterator[Metric]:
    """What is unknown is left out."""
    if bounds := traffic.bounds:
        yield _gauge("bound_ttft_seconds", "Bound on TTFT", bounds.ttft_ms / 1000)
        yield _gauge("bound_tpot_seconds", "Bound on TPOT", bounds.tpot_ms / 1000)
        yield _gauge("bound_percentile", "Percentile that must meet each", bounds.percentile)
    yield _gauge("bounds_missed", "1 if the recent requests miss the bounds", traffic.missed)
    causes = {name: name in traffic.causes for name in CAUSES}
    yield _by("cause", "miss_cause", "1 if the bounds are missed and this is off the plan", causes)
    yield _gauge("recent_window_seconds", "What the recent figures cover", traffic.window_s)
    yield _by("outcome", "recent_outcomes", "Requests that ended", traffic.outcomes)
    if traffic.within_bounds is not None:
        yield _gauge("recent_within_bounds", "Share answered in both bounds", traffic.within_bounds)
    for name, times_ms in (("ttft", traffic.ttft_ms), ("tpot", traffic.tpot_ms)):
        times_s = {percentile: time_ms / 1000 for percentile, time_ms in times_ms.items()}
        yield _by("percentile", f"recent_{name}_seconds", "Of requests that got tokens", times_s)
    for kind, figures in (("recent", traffic.seen), ("planned", traffic.planned)):
        for name, meaning in _FIGURES.items():
            if (value := getattr(figures, name)) is not None:
                yield _gauge(f"{kind}_{name}", meaning, value)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"splitserve_{name}", meaning, float(value))


def _by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"splitserve_{name}", meaning, labels=(label,))
    for key, value in values.items():
        family.add_metric((key,), float(value))
    return family
