"""The alerts and the dashboard, by Prometheus's own checker.

tests/serving/test_missed_bounds.py checks that a deployment has the metrics that they name.
"""

import json
import shutil
import subprocess

import pytest
import yaml

from deploy.targets import alerts, dashboard

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")

# A sample a minute, for half an hour.
HEALTHY = {
    "routers": "2x30",
    "bound_percentile": "99x30",
    'outcomes_total{router="a",outcome="within"}': "0+500x30",
    'outcomes_total{router="b",outcome="within"}': "0+484x30",
    # Each is under 1%, though not both together.
    'outcomes_total{router="a",outcome="late_ttft"}': "0+8x30",
    'outcomes_total{router="b",outcome="late_tpot"}': "0+8x30",
    'miss_cause{cause="more_load"}': "0x30",
    "recent_qps": "16x30",
    "planned_qps": "20x30",
    **{
        f"{kind}_{pool}_workers": "3x30"
        for kind in ("recent", "planned")
        for pool in ("prefill", "decode")
    },
    "recent_prefill_slowdown": "1x30",
    "recent_decode_slowdown": "1.1x30",
}
REFUSED = 'outcomes_total{router="a",outcome="refused"}'
# What differs from HEALTHY, and what then fires at the twentieth minute.
CASES = {
    "healthy": ({}, []),
    "idle": ({name: "7x30" for name in HEALTHY if name.startswith("outcomes")}, []),
    "overloaded": (
        {REFUSED: "0+9000x30", "recent_qps": "160x30", 'miss_cause{cause="more_load"}': "1x30"},
        ["RequestsUnanswered", "BoundsMissed", "BoundsMissedBecause", "NearPlannedLoad"],
    ),
    "one bad minute": ({REFUSED: "0x15 900x14"}, []),
    "a few refused": ({REFUSED: "0+5x30"}, ["BoundsMissed"]),
    "slow tokens": (
        {'outcomes_total{router="b",outcome="late_tpot"}': "0+30x30"},
        ["BoundsMissed"],
    ),
    "a lower percentile": ({REFUSED: "0+30x30", "bound_percentile": "90x30"}, []),
    "a worker lost": ({"recent_decode_workers": "3 2x29"}, ["WorkersMissing"]),
    "a worker restarted": ({"recent_prefill_workers": "3x15 2x14"}, []),
    "slow steps": ({"recent_decode_slowdown": "1.5x30"}, ["WorkersSlow"]),
    "the routers died": ({"routers": "2x10 0x19"}, ["NoRouter"]),
    "the frontends died": ({"routers": "2x10 stale"}, ["NoRouter"]),
    "the stock router": ({"routers": "0x30"}, []),
}


def promtool(folder, *words):
    done = subprocess.run(["promtool", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def series_of(values, job):
    """Two frontends report the same."""
    for name, samples in values.items():
        metric, _, labels = name.rstrip("}").partition("{")
        for pod in "12":
            series = f'splitserve_{metric}{{job="{job}",instance="{pod}",{labels}}}'
            yield {"series": series, "values": samples}


def test_each_alert_fires_for_its_fault_and_for_no_other(tmp_path):
    (tmp_path / alerts.FILE).write_text(alerts.alert_files()[alerts.FILE])
    promtool(tmp_path, "check", "rules", alerts.FILE)
    series = [s for job, (diff, _) in CASES.items() for s in series_of(HEALTHY | diff, job)]
    firing = [
        {"labels": f'{{job="{job}",alertname="Splitserve{name}"}}', "value": 1}
        for job, (_, names) in CASES.items()
        for name in names
    ]
    query = 'count by (job, alertname) (ALERTS{alertstate="firing"})'
    summary = "overloaded refuses or fails 90% of its requests"
    worded = {"exp_labels": {"job": "overloaded", "severity": "critical"}}
    test = {
        "interval": "1m",
        "input_series": series,
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": firing}],
        "alert_rule_test": [
            {
                "alertname": "SplitserveRequestsUnanswered",
                "eval_time": "20m",
                "exp_alerts": [worded | {"exp_annotations": {"summary": summary}}],
            }
        ],
    }
    (tmp_path / "cases.yaml").write_text(yaml.dump({"rule_files": [alerts.FILE], "tests": [test]}))
    promtool(tmp_path, "test", "rules", "cases.yaml")


def test_the_dashboards_queries_are_valid(tmp_path):
    panels = json.loads(dashboard.dashboard_files()[dashboard.FILE])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query_{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool(tmp_path, "check", "rules", "rules.yaml")
