"""The cases in which routers are raced, each on eight emulated RTX PRO 6000 GPUs.

A deployment runs by itself, with admission on, and its workers are called through Dynamo, as
NVIDIA's are. SPLITSERVE_TEST_DATA names the folder that holds the traces.
"""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
from msgspec import structs

from benchmarks.reference import REFERENCE, planned
from benchmarks.table import skip
from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import connect
from harness.mlperf.verdict import Trial
from harness.results import LayoutResult
from harness.sweep.rate_search import search_url
from harness.sweep.search import nearest_miss
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.runtime.multiplex import SWITCH
from tests.serving.cluster import cluster

_BASE = structs.replace(REFERENCE, precision=0.02, prefix_caching=True)
# Three passes. In one, a queue could put off the longest prompts until the run is over.
_MOONCAKE = structs.replace(
    _BASE,
    model="llama3.1-8b",
    workload="traces/mooncake_conversation_head500.jsonl",
    min_queries=1500,
)
_AZURE = structs.replace(
    _BASE,
    workload="traces/AzureLLMInferenceTrace_conv.csv",
    min_duration_s=60,
    prefix_caching=False,
)
CHAT = structs.replace(
    _BASE,
    workload="chat:system=1000,document=500-1500,user=30-100,answer=40-120,turns=4-6,users=1200",
    tpot_ms=100,
    min_duration_s=60,
)
# The title, the question and the layout. Mooncake's longest prompt takes 12.4 s by itself.
CASES = {
    "mooncake-p90": (
        "Mooncake, 5 s at p90",
        structs.replace(_MOONCAKE, ttft_ms=5000, percentile=90),
        "8A",
    ),
    "mooncake-p99": ("Mooncake, 15 s at p99", structs.replace(_MOONCAKE, ttft_ms=15_000), "8A"),
    "chat": ("Multi-turn chat", CHAT, "3P+5A"),
    "azure": ("Azure's conversations", _AZURE, "3P+5D"),
}


class Arm(NamedTuple):
    spec: Spec
    workload: Workload
    plan: LayoutResult

    def changed(self, **keys):
        """The same workers."""
        return self._replace(spec=structs.replace(self.spec, **keys))


class Found(NamedTuple):
    best: Trial | None
    miss: Trial | None
    machine: str

    @property
    def qps(self):
        return self.best.target_qps if self.best else 0.0

    @property
    def worst_ttft_s(self):
        return self.best.ttft_max_ms / 1000 if self.best else 0.0

    def __str__(self):
        return f"{self.qps:.1f}" + (f" (not {self.miss.target_qps:.1f})" if self.miss else "")


def arm_of(spec, layout):
    """Our router, with the plan's settings. Azure's lengths come at LoadGen's arrivals."""
    if spec.workload.startswith("traces/"):
        trace = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""), spec.workload)
        if not trace.is_file():
            skip(f"{trace} is missing: set SPLITSERVE_TEST_DATA")
        spec = structs.replace(spec, workload=str(trace))
    workload = load_workload(spec)
    if spec.workload.endswith(".csv"):
        workload = dataclasses.replace(workload, arrivals_s=None)
    return Arm(spec, workload, planned(layout, workload, spec))


@contextlib.contextmanager
def serving(arm):
    """Its URL."""
    keys = structs.asdict(arm.spec) | {"port": 0, "oversubscribe": True}
    with (
        mock.patch.dict(os.environ, {SWITCH: "0"}),
        # A queue may put a few prompts off for minutes and still meet its percentile.
        mock.patch("harness.mlperf.trial._usual_stall_s", lambda _: 600),
        cluster(layout=arm.plan.layout, groups=arm.plan.groups, **keys) as served,
    ):
        warm_up(connect(served.url, arm.spec), 64)
        yield served.url


def search(arm, start_share=1.0):
    """From half a step below the plan's rate, so that two trials can confirm it."""
    start_qps = start_share * arm.plan.qps * (1 - arm.spec.precision / 2)
    with serving(arm) as url, tempfile.TemporaryDirectory() as folder:
        psutil.cpu_percent()
        found = search_url(url, arm.spec, arm.workload, start_qps, Path(folder))
        machine = f"cores {psutil.cpu_percent():.0f}% busy"
    if any(trial.saturated for trial in found.trials):
        machine += "; the load generator was saturated"
    return Found(found.best, nearest_miss(found.trials), machine)
