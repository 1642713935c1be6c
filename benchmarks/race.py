"""Rate searches against several endpoints, which take turns so that noise falls on all alike."""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.mlperf.verdict import Trial
from harness.results import LoadPoint
from harness.sweep.search import StopReason, next_rate
from harness.workload.workload import Workload
from splitserve.config.spec import Spec

_ATTEMPTS = 2  # at a rate, since one slow moment of the machine fails a trial


class Entrant(NamedTuple):
    urls: Mapping[str, str]  # by setting. A rate's attempts take them in turn.
    start_qps: float


class Best(NamedTuple):
    trial: Trial
    setting: str


def burst_qps(url: str, spec: Spec, workload: Workload, num_queries: int) -> float:
    """The rate at which an endpoint works off queries that all arrive at once."""
    burst = structs.replace(spec, scenario="offline", min_duration_s=None, min_queries=num_queries)
    trial = _trial(url, burst, workload, 1.0)
    if not trial.valid:
        raise SystemExit(f"a burst failed: {trial.reason}")
    return trial.qps


def race(
    entrants: Mapping[str, Entrant], spec: Spec, workload: Workload, least_qps: float = 0.0
) -> dict[str, Best]:
    """The valid trial with the most tokens/s, of each entrant that has one.

    Slow trials are long, so none runs below `least_qps`.
    """
    verdicts: dict[str, list[Trial]] = {name: [] for name in entrants}  # one for each rate
    failures = dict.fromkeys(entrants, 0)  # at the present rate
    turns = {name: itertools.cycle(each.urls) for name, each in entrants.items()}
    settings = {name: next(turns[name]) for name in entrants}
    best: dict[str, Best] = {}
    searching = list(entrants)
    while searching:
        for name in list(searching):
            qps = next_rate(verdicts[name], entrants[name].start_qps, spec.precision)
            if isinstance(qps, StopReason) or qps < least_qps:
                searching.remove(name)
                continue
            trial = _trial(entrants[name].urls[settings[name]], spec, workload, qps)
            print(f"{name}, {settings[name]}: {trial.describe()}", flush=True)
            if not trial.valid:
                failures[name] += 1
                settings[name] = next(turns[name])
            elif name not in best or trial.tokens_per_s > best[name].trial.tokens_per_s:
                best[name] = Best(trial, settings[name])
            if trial.valid or failures[name] == _ATTEMPTS:
                verdicts[name].append(trial)
                failures[name] = 0
    return best


def figure(point: LoadPoint | None) -> str:
    return f"{point.tokens_per_s:.1f}" if point else "no valid rate"


def ratio(ours: LoadPoint | None, peer: LoadPoint | None) -> str:
    return f"{ours.tokens_per_s / peer.tokens_per_s:.2f}x" if ours and peer else ""


def _trial(url: str, spec: Spec, workload: Workload, qps: float) -> Trial:
    endpoint = connect(url, spec)
    warm_up(endpoint, 4)
    with tempfile.TemporaryDirectory() as folder:
        options = TrialOptions(stops_early=True)
        trial = run_trial(endpoint, spec, workload, qps, Path(folder), options)
    warm_up(endpoint, 2)  # these wait behind what is left, which would slow the next entrant
    return trial
