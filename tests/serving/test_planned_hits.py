"""The hit rate that a plan gives is the one that its deployment has.

Eviction and routing are checked apart, each where timing decides nothing. Together they are
chaotic: one answer that ends sooner moves a conversation, and with it every later eviction.
"""

import pytest

from harness.mlperf.trial import run_trial
from harness.plan.api import plan
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

KEYS = {
    "device": "h100",
    "backend": "emulated",
    "workload": "chat:system=0,document=200-600,user=20-60,answer=2-3,turns=3-5,users=24",
    "min_queries": 200,
}
AMPLE_BLOCKS = 5000


def planned(layout, **keys):
    spec = Spec(model="llama3.1-8b", layouts=(layout,), **KEYS, **keys)
    [row] = plan(spec, load_workload(spec)).layouts
    return spec, row


def planned_and_served(layout, folder, **keys):
    spec, row = planned(layout, **keys)
    with cluster(spec.model, layout, groups=row.groups, benchmark=True, **KEYS, **keys) as served:
        trial = run_trial(served.url, spec, load_workload(spec), row.qps, folder)
    return row.cache_hit_rate, trial.cache_hit_rate


@pytest.fixture(scope="module")
def most_hits():
    """Of one cache that holds every conversation."""
    return planned("1A", kv_blocks=AMPLE_BLOCKS, concurrency=1)[1].cache_hit_rate


def test_a_small_cache_loses_the_hits_that_the_plan_says(tmp_path, most_hits):
    in_plan, served = planned_and_served("1A", tmp_path, kv_blocks=330, concurrency=1)
    assert 0.3 < in_plan < most_hits - 0.1
    assert served == pytest.approx(in_plan, abs=0.002)


def test_turns_follow_their_conversation_to_its_worker_as_planned(tmp_path, most_hits):
    in_plan, served = planned_and_served("2A", tmp_path, kv_blocks=AMPLE_BLOCKS, concurrency=6)
    assert in_plan == pytest.approx(most_hits, abs=0.01)
    assert served == pytest.approx(in_plan, abs=0.01)
