"""Emulated workers against the simulator: `python -m benchmarks.emulation [CASE]`.

`reference` is the reference machine under real LoadGen at 90% of each layout's planned rate:
OpenOrca's lengths, 60 s of arrivals. The simulator is given the same run. Memory is the peak,
over the run, of every process together: workers, router, frontend, supervisor and LoadGen.

`state` is a split of Qwen3.5-27B, whose linear attention keeps a state for each request. Chats
run in a closed loop, with more at once than either pool has room for. A second prediction
keeps the plan's batch limits and step times, but gives states no memory and lets a hit end at any
block. It shows what the rehearsal can tell apart.
SPLITSERVE_TEST_DATA names the folder that holds the model's config.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from msgspec import structs

from benchmarks.processes import family_memory_bytes
from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record, skip
from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.plan.api import plan, predict
from harness.plan.from_spec.questions import load_of
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

SPEC = structs.replace(REFERENCE, min_duration_s=60)
STATE_MODEL, STATE_LAYOUT = "serving-2/configs/Qwen3.5-27B", "1P+1D"
STATE_KEYS = {
    "device": "h100",
    "backend": "emulated",
    "workload": "chat:system=0,document=4000-8000,user=50-150,answer=300-500,turns=3-5,users=64",
    "concurrency": 56,
    "min_queries": 600,
    "min_duration_s": 60,
    "stream_interval": 20,
}


def rehearse(layout, workload):
    result, samples = planned(layout, workload), []
    qps = 0.9 * result.qps
    with emulated(result) as served, tempfile.TemporaryDirectory() as folder:

        def sample(*_):
            if not samples or time.monotonic() - samples[-1][0] > 10:
                samples.append(
                    (time.monotonic(), family_memory_bytes(), served.status().router.in_flight)
                )

        endpoint = connect(served.url, SPEC)
        warm_up(endpoint, 32)
        trial = run_trial(
            endpoint, SPEC, workload, qps, Path(folder), TrialOptions(on_progress=sample)
        )
    predicted = predict(SPEC, result.groups, workload, qps)
    print(trial, predicted, sep="\n")
    _, memory_bytes, streams = map(max, zip(*samples, strict=True))
    ours, theirs = (
        f"{p.tpot_mean_ms:.1f} ms (p99 {p.tpot_p99_ms:.1f})" for p in (trial, predicted)
    )
    ratio = f"{trial.tpot_mean_ms / predicted.tpot_mean_ms:.2f}x"
    run = f"{layout} at {qps:.0f} requests/s, {streams:,} streams"
    verdict = f"{'VALID' if trial.valid else trial.reason}, {memory_bytes / 1e9:.1f} GB"
    return [
        Row(
            f"{run}: verdict and memory", verdict, "", "", "", "no failure, under 4 GB", "emulated"
        ),
        Row("... mean TPOT", ours, f"simulator, {theirs}", "", ratio, "within 10%", "emulated"),
    ]


def reference_rows():
    lengths = load_workload(REFERENCE)
    return [row for layout in ("8A", "3P+5D") for row in rehearse(layout, lengths)]


def state_rows():
    model = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""), STATE_MODEL)
    if not model.exists():
        skip(f"{model} is missing: set SPLITSERVE_TEST_DATA")
    spec = Spec(model=str(model), layouts=(STATE_LAYOUT,), **STATE_KEYS)
    workload = load_workload(spec)
    [result] = plan(spec, workload).layouts
    stateless = tuple(
        structs.replace(each, engine=structs.replace(each.engine, state_blocks=0, state_interval=0))
        for each in result.groups
    )
    load = load_of(spec, workload)
    without = load.point(load.run(stateless, spec.concurrency))
    with (
        cluster(spec.model, STATE_LAYOUT, groups=result.groups, benchmark=True, **STATE_KEYS) as up,
        tempfile.TemporaryDirectory() as folder,
    ):
        trial = run_trial(up.url, spec, workload, result.qps, Path(folder))

    def row(measure, field, form):
        ours, theirs, other = (getattr(each, field) for each in (trial, result, without))
        peer = f"the plan, {theirs:{form}}; with no state, {other:{form}}"
        ratio = f"{ours / theirs:.2f}x"
        return Row(measure, f"{ours:{form}}", peer, "", ratio, "within 5%", "emulated")

    run = f"Qwen3.5-27B, {STATE_LAYOUT} on H100s, {spec.concurrency} chats at once"
    return [
        row(f"{run}: tokens/s", "tokens_per_s", ",.0f"),
        row("... mean TTFT, ms", "ttft_mean_ms", ",.0f"),
        row("... mean TPOT, ms", "tpot_mean_ms", ".1f"),
        row("... hit rate", "cache_hit_rate", ".1%"),
    ]


if __name__ == "__main__":
    cases = {"reference": reference_rows, "state": state_rows}
    for name in sys.argv[1:] or cases:
        record(f"emulation {name}", cases[name]())
