"""The reference machine, emulated, under real LoadGen at 90% of each layout's planned rate.

OpenOrca's lengths, 60 s of arrivals. The simulator is given the same run. Memory is the peak,
over the run, of every process together: workers, router, frontend, supervisor and LoadGen.
"""

import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.processes import family_memory_bytes
from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record
from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.plan.api import predict
from harness.workload.load import load_workload

SPEC = msgspec.structs.replace(REFERENCE, min_duration_s=60)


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


if __name__ == "__main__":
    lengths = load_workload(REFERENCE)
    record("emulation", [row for layout in ("8A", "3P+5D") for row in rehearse(layout, lengths)])
