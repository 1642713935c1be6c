"""Carrying out a rate search: trial after trial, each stored as it ends, within a deadline."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf import rules
from harness.mlperf.endpoint import Endpoint, warm_up
from harness.mlperf.job import Progress
from harness.mlperf.progress import Say, progress_printer, to_stderr
from harness.mlperf.records import PERFORMANCE_FILE, Performance, TrialFolders
from harness.mlperf.trial import TrialOptions, connect, run_trial
from harness.mlperf.verdict import Trial, departures
from harness.results import LoadPoint
from harness.sweep.budget import trial_seconds
from harness.sweep.search import StopReason, best_trial, nearest_miss, next_rate, rounded
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import RunFailed
from splitserve.files import write_json

# Runs one trial of a spec at a rate, with its logs in a folder.
Attempt = Callable[[Spec, float, Path, TrialOptions], Trial]

_PILOT_BURSTS = (8, 32, 128, 512, 2048, 8192)
_PILOT_SHARE = 0.7  # of a burst's throughput, as a first rate under latency bounds


class OutOfTime(Exception):
    """The budget ended in the middle of something, which is dropped."""


@dataclass(frozen=True)
class Deadline:
    """Times on the monotonic clock."""

    soft_s: float = math.inf  # no trial is begun that would end after this,
    extended_s: float = math.inf  # or after this, while nothing is valid
    hard_s: float = math.inf  # whatever is running is stopped

    def check(self) -> None:
        if monotonic() > self.hard_s:
            raise OutOfTime


@dataclass(frozen=True)
class SearchResult:
    trials: tuple[Trial, ...]
    stop_reason: StopReason

    @property
    def best(self) -> Trial | None:
        return best_trial(self.trials)

    @property
    def shown(self) -> Trial | None:
        """The best valid trial, or failing that the nearest miss."""
        return self.best or nearest_miss(self.trials)


@dataclass(frozen=True, kw_only=True)
class RateSearch:
    spec: Spec
    workload: Workload
    folders: TrialFolders
    attempt: Attempt
    options: TrialOptions
    deadline: Deadline
    say: Say
    predicted: LoadPoint | None = None
    startup_s: Callable[[], float] = lambda: 0.0  # what the next attempt must first spend

    def run(self, trials: list[Trial], start_qps: float | None) -> SearchResult:
        """Go on from `trials`, and add to them. With no rate to start from, pilots find one."""
        try:
            start_qps = start_qps or (trials[0].target_qps if trials else self._pilot())
            while not isinstance(qps := self._affordable_rate(trials, start_qps), StopReason):
                trials.append(self.trial(qps))
        except OutOfTime:
            qps = StopReason.OUT_OF_TIME
        return SearchResult(tuple(trials), qps)

    def trial(self, qps: float) -> Trial:
        folder = self.folders.begin()
        count = rules.run_length(self.spec, self.workload, qps)
        self.say(f"{folder.name}: {count:,} queries at {qps:g} queries/s")
        trial = self.attempt(self.spec, qps, folder, self._watched())
        self.folders.finish(folder, trial)
        self.say(f"{folder.name}: {trial.describe()}")
        return trial

    def _affordable_rate(self, trials: list[Trial], start_qps: float) -> float | StopReason:
        best, spec = best_trial(trials), self.spec

        def rate(trials_left: float) -> float | StopReason:
            offline = spec.scenario == "offline"
            return next_rate(
                trials, start_qps, spec.precision, offline=offline, trials_left=trials_left
            )

        def seconds(qps: float) -> float:
            return trial_seconds(spec, self.workload, qps, best or self.predicted)

        if isinstance(unhurried := rate(math.inf), StopReason):
            return unhurried
        now_s = monotonic() + self.startup_s()
        hurried = rate((self.deadline.soft_s - now_s) / seconds(unhurried))
        left_s = (self.deadline.soft_s if best else self.deadline.extended_s) - now_s
        choices = [hurried, unhurried]
        # A cautious rate makes a longer trial, which may not fit where a bolder one does.
        if not best and spec.scenario != "offline" and (miss := nearest_miss(trials)):
            choices += [rounded(share * miss.qps) for share in (0.75, 0.9)]
        fitting = (
            qps for qps in choices if not isinstance(qps, StopReason) and seconds(qps) <= left_s
        )
        return next(fitting, StopReason.OUT_OF_TIME)

    def _pilot(self) -> float:
        """Send ever larger bursts until the throughput stops growing."""
        longest_s = max(2.0, rules.run_rules(self.spec, self.workload).min_duration_s / 8)
        qps = 0.0
        for count in _PILOT_BURSTS:
            burst = structs.replace(
                self.spec, scenario="offline", min_duration_s=None, min_queries=count
            )
            with tempfile.TemporaryDirectory() as folder:
                trial = self.attempt(burst, 1.0, Path(folder), self._watched())
            if not trial.valid:
                if qps:
                    break
                raise RunFailed(f"a first burst of {count} queries did not pass: {trial.reason}")
            self.say(f"pilot: a burst of {count:,} ran at {trial.qps:.4g} queries/s")
            has_grown, qps = trial.qps > 1.3 * qps, max(qps, trial.qps)
            if not has_grown or trial.wall_s > longest_s:
                break
        return qps if self.spec.scenario == "offline" else _PILOT_SHARE * qps

    def _watched(self) -> TrialOptions:
        tick = progress_printer(self.say)

        def on_progress(now: Progress, num_queries: int) -> None:
            self.deadline.check()
            tick(now, num_queries)

        return replace(self.options, on_progress=on_progress)


def attempts_on(endpoint: Endpoint, workload: Workload) -> Attempt:
    """Trials against a server whose queues we cannot see."""

    def attempt(spec: Spec, qps: float, folder: Path, options: TrialOptions) -> Trial:
        # These queue behind whatever an earlier trial has left, so it is gone when they return.
        warm_up(endpoint, 4)
        return run_trial(endpoint, spec, workload, qps, folder, options)

    return attempt


def search_url(
    url: str,
    spec: Spec,
    workload: Workload,
    start_qps: float | None,
    folder: Path,
    say: Say = to_stderr,
) -> SearchResult:
    """One whole search against an endpoint, to `spec.precision`."""
    return RateSearch(
        spec=spec,
        workload=workload,
        folders=TrialFolders(folder),
        attempt=attempts_on(connect(url, spec), workload),
        options=TrialOptions(stops_early=True),
        deadline=Deadline(),
        say=say,
    ).run([], start_qps)


def record_performance(
    folder: Path,
    spec: Spec,
    workload: Workload,
    found: SearchResult,
    layout: str | None = None,
    notes: tuple[str, ...] = (),
) -> Performance:
    trial = found.shown
    assert trial
    performance = Performance(
        **structs.asdict(structs.replace(trial, notes=(*trial.notes, *notes))),
        basis=backend_of(spec).basis,
        spec=spec,
        workload_digest=workload.digest,
        departures=tuple(departures(spec, workload)),
        logs=TrialFolders(folder).folder_of(trial).name,
        layout=layout,
        trials=found.trials,
    )
    write_json(folder / PERFORMANCE_FILE, performance)
    return performance


def unofficial_note(spec: Spec, workload: Workload) -> tuple[str, ...]:
    differing = departures(spec, workload)
    if not differing:
        return ()
    note = f"Unofficial: this differs from an MLPerf run in its {', '.join(differing)}."
    if spec.percentile < 99 and spec.scenario != "offline":
        note += (
            f" Bounds at p{spec.percentile:g} are a quick setting: "
            f"VALID at p99 needs {rules.min_queries(0, 99.0)} queries."
        )
    return (note,)
