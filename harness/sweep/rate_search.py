"""Runs the trials of a search within a deadline, and stores each as it ends."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from harness.mlperf import rules
from harness.mlperf.endpoint import Endpoint, warm_up
from harness.mlperf.job import Progress
from harness.mlperf.prefix_cache import with_runs_kept_apart
from harness.mlperf.progress import Say, progress_printer, to_stderr
from harness.mlperf.trial import TrialOptions, connect, num_queries_of, run_trial
from harness.mlperf.verdict import Trial, load_in_words
from harness.results import LoadPoint
from harness.sweep.budget import trial_seconds
from harness.sweep.deadline import Deadline, OutOfTime
from harness.sweep.search import (
    SearchResult,
    StopReason,
    best_trial,
    nearest_miss,
    next_concurrency,
    next_rate,
    next_sessions,
    rounded,
)
from harness.sweep.trial_folders import TrialFolders
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import RunFailed

# Runs one trial of a spec at a rate, with its logs in a folder.
RunTrial = Callable[[Spec, float, Path, TrialOptions], Trial]

_PILOT_BURSTS = (8, 32, 128, 512, 2048, 8192)
_PILOT_SHARE = 0.7  # of a burst's throughput, as a first rate under latency bounds


@dataclass(frozen=True, kw_only=True)
class RateSearch:
    spec: Spec
    workload: Workload
    folders: TrialFolders
    run_trial: RunTrial
    options: TrialOptions
    deadline: Deadline
    say: Say
    by_sessions: bool = False  # the load is a number of sessions, and not a rate
    predicted: LoadPoint | None = None
    startup_s: Callable[[], float] = lambda: 0.0  # what the next trial must first spend

    def run(self, trials: list[Trial], start: float | None) -> SearchResult:
        """Go on from `trials`, and add to them. With no rate to `start` from, pilots find one."""
        concurrency = self.spec.concurrency
        try:
            if concurrency:
                stop_reason = self._run_closed_loops(trials, concurrency)
            elif self.by_sessions:
                stop_reason = self._search_sessions(trials, start)
            else:
                stop_reason = self._search(trials, start)
        except OutOfTime:
            stop_reason = StopReason.OUT_OF_TIME
        return SearchResult(
            tuple(trials), stop_reason, concurrency, rules.ignores_bounds(self.spec)
        )

    def trial(
        self, qps: float, concurrency: int | None = None, sessions: int | None = None
    ) -> Trial:
        folder = self.folders.begin()
        spec = structs.replace(self.spec, concurrency=concurrency, sessions=sessions)
        count = num_queries_of(spec, self.workload, qps)
        at_least = "at least " if rules.num_clients(spec) and spec.min_duration_s else ""
        self.say(f"{folder.name}: {at_least}{count:,} queries {load_in_words(qps, spec)}")
        trial = self.run_trial(spec, qps, folder, self._watched())
        self.folders.finish(folder, trial)
        self.say(f"{folder.name}: {trial.describe()}")
        return trial

    def has_time_for(self, qps: float, like: LoadPoint | None, *, has_result: bool) -> bool:
        needed_s = self.startup_s() + trial_seconds(self.spec, self.workload, qps, like)
        return needed_s <= self.deadline.left_s(has_result=has_result)

    def _search(self, trials: list[Trial], start_qps: float | None) -> StopReason:
        if not (start_qps or trials or self.startup_s() < self.deadline.left_s(has_result=False)):
            return StopReason.OUT_OF_TIME
        start_qps = start_qps or (trials[0].target_qps if trials else self._pilot())
        while not isinstance(qps := self._affordable_rate(trials, start_qps), StopReason):
            trials.append(self.trial(qps))
        return qps

    def _run_closed_loops(self, trials: list[Trial], concurrency: int) -> StopReason:
        while not isinstance(count := next_concurrency(trials, concurrency), StopReason):
            # Each client sends as many queries, so fewer clients take no longer.
            done = [each for each in trials if each.has_figures]
            if not self.has_time_for(
                0, done[-1] if done else self.predicted, has_result=bool(done)
            ):
                return StopReason.OUT_OF_TIME
            trials.append(self.trial(0, count))
        return count

    def _search_sessions(self, trials: list[Trial], planned: float | None) -> StopReason:
        while not isinstance(count := next_sessions(trials, self.spec, planned), StopReason):
            best, spec = best_trial(trials), structs.replace(self.spec, sessions=count)
            trial_s = trial_seconds(spec, self.workload, 0, best or self.predicted)
            left_s = self.deadline.left_s(has_result=best is not None) - self.startup_s()
            if trial_s > left_s:
                return StopReason.OUT_OF_TIME
            hurried = next_sessions(trials, self.spec, planned, left_s / trial_s)
            assert not isinstance(hurried, StopReason)
            trials.append(self.trial(0, sessions=hurried))
        return count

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
        startup_s = self.startup_s()
        hurried = rate((self.deadline.left_s(has_result=True) - startup_s) / seconds(unhurried))
        left_s = self.deadline.left_s(has_result=best is not None) - startup_s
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
                trial = self.run_trial(burst, 1.0, Path(folder), self._watched())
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


def trials_against(endpoint: Endpoint, workload: Workload) -> RunTrial:
    """Trials against a server whose queues we cannot see."""

    def run(spec: Spec, qps: float, folder: Path, options: TrialOptions) -> Trial:
        # These queue behind whatever an earlier trial has left, so it is gone when they return.
        warm_up(endpoint, 4)
        return run_trial(endpoint, spec, workload, qps, folder, options)

    return run


def search_url(
    url: str,
    spec: Spec,
    workload: Workload,
    start: float | None,
    folder: Path,
    say: Say = to_stderr,
    most_s: float = math.inf,
) -> SearchResult:
    """One whole search against an endpoint, to `spec.precision` or until `most_s` are spent."""
    return RateSearch(
        spec=spec,
        workload=workload,
        folders=TrialFolders(folder),
        run_trial=trials_against(with_runs_kept_apart(connect(url, spec), workload), workload),
        options=TrialOptions(stops_early=True),
        deadline=Deadline(hard_s=most_s),
        say=say,
        by_sessions=rules.runs_sessions(spec, workload),
    ).run([], start)
