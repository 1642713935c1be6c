"""Alert rules for Prometheus. They read the bounds and the plan from the metrics themselves.

A deployment is a `job` in a `namespace`. Every frontend reports the whole of it, so series are
reduced with `max` before any are added up.
"""

from typing import Any

from deploy.targets.containers import to_yaml
from splitserve.traffic.window import MISSES

FILE = "alerts.yaml"

_HEADING = "For `rule_files` in prometheus.yml, or as the `spec` of a PrometheusRule."
_BY = "namespace, job"
_WORKERS = ("prefill_workers", "decode_workers")


def alert_files() -> dict[str, str]:
    return {FILE: to_yaml(_HEADING, {"groups": [{"name": "splitserve", "rules": _rules()}]})}


def _rules() -> list[dict[str, Any]]:
    allowed = f"1 - {_gauge('bound_percentile')} / 100"
    missed = " or ".join(f"{_share(names, '5m')} > {allowed}" for names in MISSES.values())
    short = (f"{_gauge(f'recent_{name}')} < {_gauge(f'planned_{name}')}" for name in _WORKERS)
    slow = (f"{_gauge(f'recent_{pool}_slowdown')} > 1.25" for pool in ("prefill", "decode"))
    return [
        _rule(
            "NoRouter",
            f"max by ({_BY}) (max_over_time(splitserve_routers[1d])) > 0 "
            f"unless {_gauge('routers')} > 0",
            "2m",
            "critical",
            "has no frontend or no router that answers",
        ),
        _rule(
            "RequestsUnanswered",
            f"{_share(('refused', 'failed'), '2m')} > 0.1",
            "3m",
            "critical",
            "refuses or fails {{ $value | humanizePercentage }} of its requests",
        ),
        # It waits for longer than its window, so that one bad moment does not fire it.
        _rule(
            "BoundsMissed",
            missed,
            "7m",
            "warning",
            "misses a bound for {{ $value | humanizePercentage }} of its requests",
        ),
        _rule(
            "BoundsMissedBecause",
            f"max by ({_BY}, cause) (max_over_time(splitserve_miss_cause[5m])) == 1",
            "7m",
            "info",
            "misses its bounds, and differs from its plan in this: {{ $labels.cause }}",
        ),
        _rule("WorkersMissing", " or ".join(short), "15m", "warning", "lacks planned workers"),
        _rule(
            "WorkersSlow",
            " or ".join(slow),
            "15m",
            "warning",
            'has steps that take {{ $value | printf "%.2f" }} times as long as planned',
        ),
        _rule(
            "NearPlannedLoad",
            f"max by ({_BY}) (avg_over_time(splitserve_recent_qps[5m])) "
            f"/ {_gauge('planned_qps')} > 0.9",
            "15m",
            "info",
            "gets {{ $value | humanizePercentage }} of its planned rate",
        ),
    ]


def _rule(name: str, expression: str, wait: str, severity: str, summary: str) -> dict[str, Any]:
    return {
        "alert": f"Splitserve{name}",
        "expr": expression,
        "for": wait,
        "labels": {"severity": severity},
        "annotations": {"summary": "{{ $labels.job }} " + summary},
    }


def _gauge(name: str) -> str:
    return f"max by ({_BY}) (splitserve_{name})"


def _share(outcomes: tuple[str, ...], window: str) -> str:
    def rate(selector: str) -> str:
        each = f"rate(splitserve_outcomes_total{selector}[{window}])"
        return f"sum by ({_BY}) (max by ({_BY}, router, outcome) ({each}))"

    return rate('{outcome=~"' + "|".join(outcomes) + '"}') + " / " + rate("")
