"""The hit rate that a plan gives is the one that its deployment has."""

import pytest

from harness.mlperf.trial import run_trial
from harness.plan.api import plan
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

# The caches hold only some of the open conversations, so the hits depend on routing and eviction.
KEYS = {
    "device": "h100",
    "backend": "emulated",
    "workload": "chat:system=0,document=200-600,user=20-60,answer=8-16,turns=3-5,users=24",
    "kv_blocks": 220,
    "concurrency": 6,
    "min_queries": 300,
}


def test_emulated_workers_have_the_planned_hit_rate(tmp_path):
    spec = Spec(model="llama3.1-8b", layouts=("2A",), **KEYS)
    workload = load_workload(spec)
    [row] = plan(spec, workload).layouts
    with cluster(spec.model, "2A", groups=row.groups, benchmark=True, **KEYS) as served:
        trial = run_trial(served.url, spec, workload, row.qps, tmp_path)
    assert 0.55 < row.cache_hit_rate < 0.66  # it is 0.68 with no eviction
    assert trial.cache_hit_rate == pytest.approx(row.cache_hit_rate, abs=0.03)
