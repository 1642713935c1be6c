"""A Grafana dashboard: first whether the bounds are met, then the traffic beside the plan."""

import re
from typing import Any

from splitserve.files import to_json

FILE = "dashboard.json"

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_SELECTOR = '{namespace=~"$namespace", job=~"$job"}'
_WIDTH, _HEIGHT, _COLUMNS = 8, 8, 3


def _beside_plan(name: str, legend: str = "") -> dict[str, str]:
    return {
        f"{legend} seen".strip(): f"max(splitserve_recent_{name})",
        f"{legend} planned".strip(): f"max(splitserve_planned_{name})",
    }


def _beside_bound(name: str) -> dict[str, str]:
    return {
        "p{{percentile}}": f"max by (percentile) (splitserve_recent_{name}_seconds)",
        "bound": f"max(splitserve_bound_{name}_seconds)",
    }


def _rate_by(label: str, name: str) -> dict[str, str]:
    """Every frontend reports every router, so `max` comes before `sum`."""
    each = f"max by (router, {label}) (rate(splitserve_{name}_total[$__rate_interval]))"
    return {"{{" + label + "}}": f"sum by ({label}) ({each})"}


# By title: the unit, and each legend's query.
_PANELS: dict[str, tuple[str, dict[str, str]]] = {
    "Requests within the bounds": (
        "percentunit",
        {
            "within both": "min(splitserve_recent_within_bounds)",
            "needed for each": "max(splitserve_bound_percentile) / 100",
        },
    ),
    "Bounds missed, and why": (
        "none",
        {
            "missed": "max(splitserve_bounds_missed)",
            "{{cause}}": "max by (cause) (splitserve_miss_cause) == 1",
        },
    ),
    "How requests end": ("reqps", _rate_by("outcome", "outcomes")),
    "TTFT": ("s", _beside_bound("ttft")),
    "TPOT": ("s", _beside_bound("tpot")),
    "Load": ("reqps", _beside_plan("qps") | {"busiest 5 s": "max(splitserve_recent_peak_qps)"}),
    "Mean prompt, in tokens": ("none", _beside_plan("prompt_tokens")),
    "Mean answer, in tokens": ("none", _beside_plan("answer_tokens")),
    "Cache hit rate": ("percentunit", _beside_plan("hit_rate")),
    "Workers": (
        "none",
        _beside_plan("prefill_workers", "prefill") | _beside_plan("decode_workers", "generating"),
    ),
    "Step time over the planned": (
        "none",
        {
            "prefill": "max(splitserve_recent_prefill_slowdown)",
            "generating": "max(splitserve_recent_decode_slowdown)",
        },
    ),
    "Refusals": ("reqps", _rate_by("reason", "refusals")),
    "Requests": (
        "none",
        {
            "in flight": "max(splitserve_recent_in_flight)",
            "in the queue": "max(splitserve_waiting_requests)",
        },
    ),
    "KV in use (splitserve's workers)": (
        "percentunit",
        {
            "{{role}} {{worker}}": "max by (role, worker) "
            "(1 - splitserve_kv_blocks_free / splitserve_kv_blocks)"
        },
    ),
}


def dashboard_files() -> dict[str, str]:
    variables = [
        {"name": "source", "type": "datasource", "query": "prometheus"},
        # A Prometheus outside Kubernetes has no namespaces, and "All" matches that too.
        _variable("namespace", "splitserve_routers") | {"includeAll": True, "allValue": ".*"},
        _variable("job", 'splitserve_routers{namespace=~"$namespace"}'),
    ]
    dashboard = {
        "uid": "splitserve",
        "title": "splitserve",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "templating": {"list": variables},
        "panels": [_panel(index, title, *_PANELS[title]) for index, title in enumerate(_PANELS)],
    }
    return {FILE: to_json(dashboard)}


def _variable(label: str, series: str) -> dict[str, Any]:
    query = f"label_values({series}, {label})"
    return {"name": label, "type": "query", "datasource": _SOURCE, "query": query, "refresh": 2}


def _panel(index: int, title: str, unit: str, queries: dict[str, str]) -> dict[str, Any]:
    row, column = divmod(index, _COLUMNS)
    targets = [
        {
            "refId": chr(ord("A") + number),
            "expr": re.sub(r"splitserve_\w+", rf"\g<0>{_SELECTOR}", query),
            "legendFormat": legend,
        }
        for number, (legend, query) in enumerate(queries.items())
    ]
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": targets,
    }
