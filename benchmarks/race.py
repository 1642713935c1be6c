"""Rate searches against several endpoints, which take turns so that noise falls on all alike."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.mlperf.verdict import Trial
from harness.results import LoadPoint
from harness.sweep.search import StopReason, best_trial, next_rate
from harness.workload.workload import Workload
from splitserve.config.spec import Spec


def burst_qps(name: str, url: str, spec: Spec, workload: Workload, num_queries: int) -> float:
    """The rate at which an endpoint works off queries that all arrive at once."""
    burst = structs.replace(spec, scenario="offline", min_duration_s=None, min_queries=num_queries)
    return _trial(name, url, burst, workload, 1.0).qps


def race(
    urls: Mapping[str, str],
    start_qps: Mapping[str, float],
    spec: Spec,
    workload: Workload,
    least_qps: float = 0.0,
) -> dict[str, Trial | None]:
    """Each endpoint's best valid trial. Slow trials are long, so none runs below `least_qps`."""
    trials: dict[str, list[Trial]] = {name: [] for name in urls}
    while True:
        rates = {name: next_rate(trials[name], start_qps[name], spec.precision) for name in urls}
        due = {
            n: qps
            for n, qps in rates.items()
            if not isinstance(qps, StopReason) and qps >= least_qps
        }
        if not due:
            return {name: best_trial(trials[name]) for name in urls}
        for name, qps in due.items():
            trials[name].append(_trial(name, urls[name], spec, workload, qps))


def figure(trial: LoadPoint | None) -> str:
    return f"{trial.tokens_per_s:.1f}" if trial else "no valid rate"


def ratio(ours: LoadPoint | None, peer: LoadPoint | None) -> str:
    return f"{ours.tokens_per_s / peer.tokens_per_s:.2f}x" if ours and peer else ""


def _trial(name: str, url: str, spec: Spec, workload: Workload, qps: float) -> Trial:
    endpoint = connect(url, spec)
    warm_up(endpoint, 4)
    with tempfile.TemporaryDirectory() as folder:
        trial = run_trial(
            endpoint, spec, workload, qps, Path(folder), TrialOptions(stops_early=True)
        )
    print(f"{name}: {trial.describe()}", flush=True)
    return trial
