"""A sweep: plan, measure each layout in turn, and keep the results up to date on disk."""

import math
from pathlib import Path
from time import monotonic

from msgspec import structs

from deploy.backends import backend_of
from deploy.doctor import Findings, examine
from harness.mlperf.progress import Say, to_stderr
from harness.mlperf.records import TrialFolders, layout_folder, locked_folder
from harness.mlperf.rules import run_rules
from harness.mlperf.trial import TrialOptions
from harness.models import bounds_of
from harness.plan.api import device_count, plan
from harness.report import write_report
from harness.resolve import localize
from harness.results import LayoutResult, Results, write_results
from harness.sweep import ranking, store
from harness.sweep.budget import (
    USUAL_TRIALS,
    TimeEstimate,
    format_duration,
    parse_budget,
    time_share,
    trial_seconds,
)
from harness.sweep.candidates import Candidate, candidates
from harness.sweep.rate_search import (
    Deadline,
    RateSearch,
    SearchResult,
    record_performance,
    unofficial_note,
)
from harness.sweep.search import StopReason, next_rate
from harness.sweep.trial_runner import TrialRunner
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, SplitserveError
from splitserve.files import read_json, write_atomically, write_json

_CPU_MAP_S = 60.0  # ample for the profiles that a winner map needs


def sweep(spec: Spec, folder: Path, say: Say = to_stderr, *, fresh: bool = False) -> Results:
    end_s = monotonic() + parse_budget(spec.budget)
    workload = load_workload(spec)
    with locked_folder(folder):
        if moved_to := store.open_sweep(folder, spec, workload, fresh=fresh):
            say(f"The earlier trials are now in {moved_to}.")
        say("Planning")
        return _Sweep(spec, workload, folder, end_s, say).run()


class _Sweep:
    def __init__(self, spec: Spec, workload: Workload, folder: Path, end_s: float, say: Say):
        self._spec = spec
        self._workload = workload
        self._folder = folder
        self._end_s = end_s
        self._say = say
        self._candidates, self._plan = candidates(spec, workload)
        self._startup_s = backend_of(spec).usual_startup_s  # until a launch has been timed
        self._warnings: tuple[str, ...] = ()
        self._found = {each.layout: self._stored(each) for each in self._candidates}
        self._errors: dict[str, tuple[str, Path]] = {}  # by layout: the message, and its log

    def run(self) -> Results:
        pending = self._pending()
        self._announce(pending)
        if pending:
            assert pending[0].deployment
            localize(pending[0].deployment)  # a checkpoint that cannot be had fails every layout
        self._see_doctor(again=bool(pending))
        try:
            while self._go_through(pending):  # what one layout's share has left goes to the others
                pending = sorted(
                    self._pending(), key=lambda each: bool(self._found[each.layout].best)
                )
            self._add_cpu_map()
        finally:  # what was measured before Ctrl-C is reported too
            results = self._results()
            write_results(self._folder, results)
            write_report(results, self._folder)
        return results

    def _add_cpu_map(self) -> None:
        """The map tries workers of several cores, which must be profiled: trials come first."""
        if self._spec.device == "cpu" and self._plan and monotonic() + _CPU_MAP_S < self._end_s:
            try:
                self._plan = plan(self._spec, self._workload, with_map=True)
            except SplitserveError as error:
                self._say(f"The report has no winner map: {error}")

    def _pending(self) -> list[Candidate]:
        return [
            each
            for each in self._candidates
            if each.deployment and each.layout not in self._errors
            if self._found[each.layout].stop_reason is StopReason.OUT_OF_TIME
        ]

    def _go_through(self, pending: list[Candidate]) -> bool:
        """Returns whether there was time for any trial."""
        before = dict(self._found)
        for place, candidate in enumerate(pending):
            self._measure(candidate, self._deadline(pending[place:]))
            write_results(self._folder, self._results())
        return self._found != before

    def _trials(self, candidate: Candidate) -> TrialFolders:
        return TrialFolders(layout_folder(self._folder, candidate.layout))

    def _stored(self, candidate: Candidate) -> SearchResult:
        """A search that has not ended is, so far, one that had no time."""
        trials, spec = self._trials(candidate).finished(), self._spec
        stop_reason = next_rate(trials, 1.0, spec.precision, offline=spec.scenario == "offline")
        return SearchResult(
            tuple(trials),
            stop_reason if isinstance(stop_reason, StopReason) else StopReason.OUT_OF_TIME,
        )

    def _time_estimate(self, candidate: Candidate) -> TimeEstimate:
        spec, predicted = self._spec, candidate.predicted
        if predicted is None:
            return TimeEstimate(
                self._startup_s, max(run_rules(spec, self._workload).min_duration_s, 20.0)
            )
        return TimeEstimate(
            self._startup_s, trial_seconds(spec, self._workload, predicted.qps, predicted)
        )

    def _announce(self, pending: list[Candidate]) -> None:
        if num_done := sum(len(found.trials) for found in self._found.values()):
            self._say(f"Resuming: {num_done} finished trials are kept.")
        if not pending:
            return
        usual = 1 if self._spec.scenario == "offline" else USUAL_TRIALS
        total_s = sum(
            self._time_estimate(each).with_trials(
                max(1, usual - len(self._found[each.layout].trials))
            )
            for each in pending
        )
        left_s = max(0.0, self._end_s - monotonic())
        cap = (
            f"the budget has {format_duration(left_s)} left"
            if left_s < math.inf
            else "--budget caps it"
        )
        for each in pending:
            guess = f", predicted at {each.predicted.qps:.4g} queries/s" if each.predicted else ""
            self._say(f"  {each.layout}{guess}")
        self._say(f"Measuring these takes an estimated {format_duration(total_s)} ({cap}).")

    def _see_doctor(self, *, again: bool) -> None:
        path = self._folder / store.DOCTOR_FILE
        if again:
            write_json(path, examine(self._spec))
        if path.exists():
            self._warnings = read_json(path, Findings).warnings
        for warning in self._warnings:
            self._say(f"Warning: {warning}")

    def _deadline(self, pending: list[Candidate]) -> Deadline:
        if self._end_s == math.inf:
            return Deadline()
        # Every layout that the user named should get a result; of the plan's, the best should.
        fewest = 1 if self._spec.layouts or self._spec.scenario == "offline" else USUAL_TRIALS - 1
        now_s, estimates = monotonic(), [self._time_estimate(each) for each in pending]
        soft_s, extended_s = time_share(self._end_s - now_s, estimates, fewest)
        return Deadline(now_s + soft_s, now_s + extended_s, self._end_s)

    def _measure(self, candidate: Candidate, deadline: Deadline) -> None:
        name, deployment, predicted = candidate.layout, candidate.deployment, candidate.predicted
        assert deployment
        folder, trials = layout_folder(self._folder, name), list(self._found[name].trials)
        if trials:  # a newer plan may choose other settings, which would make it another layout
            deployment = structs.replace(deployment, groups=store.stored_groups(self._folder, name))
        else:
            store.store_groups(self._folder, name, deployment.groups)

        def say(line: str) -> None:
            self._say(f"{name} {line}")

        runner = TrialRunner(deployment, self._workload, folder, deadline, say)
        search = RateSearch(
            spec=self._spec,
            workload=self._workload,
            folders=self._trials(candidate),
            attempt=runner.attempt,
            options=TrialOptions(stops_early=True),
            deadline=deadline,
            say=say,
            predicted=predicted,
            startup_s=lambda: 0.0 if runner.is_running else self._startup_s,
        )
        try:
            search.run(trials, predicted.qps if predicted else None)
        except SplitserveError as error:
            if isinstance(error, BadInput) and runner.is_running:
                raise  # the workload or the folder is at fault, as it would be for every layout
            say(f"cannot run: {error}")
            self._errors[name] = (str(error), _write_failure(folder, runner.state_dir, error))
        finally:
            runner.close()
            self._found[name] = self._stored(candidate)
            if trials:
                record_performance(folder, self._spec, self._workload, self._found[name], name)
        self._startup_s = runner.startup_s or self._startup_s

    def _row(self, candidate: Candidate) -> LayoutResult:
        name, spec, found = candidate.layout, self._spec, self._found[candidate.layout]
        row = ranking.empty_row(spec, name, "not measured: no time was left", candidate.predicted)
        if found.trials:
            row = structs.replace(row, groups=store.stored_groups(self._folder, name))
            row = ranking.with_trials(row, spec, found)
        elif candidate.deployment:
            row = structs.replace(row, groups=candidate.deployment.groups)
        if candidate.refusal:
            return structs.replace(row, limited_by="it cannot run", error=candidate.refusal)
        if name in self._errors:
            error, log = self._errors[name]
            why = row.limited_by if row.valid else f"it did not start: {error.splitlines()[0]}"
            log_name = str(log.relative_to(self._folder))
            return structs.replace(row, limited_by=why, error=error, log=log_name)
        return row

    def _results(self) -> Results:
        spec, planned = self._spec, self._plan
        rows = ranking.ranked([self._row(each) for each in self._candidates], spec)
        best = self._found[rows[0].layout].best
        notes = [*self._warnings, *unofficial_note(spec, self._workload), *self._workload.notes]
        notes += [note for each in self._found.items() for note in ranking.notes_on(*each)]
        if self._pending():
            notes.append("Not every search has ended: the same command goes on from here.")
        return Results(
            basis=rows[0].basis,
            best=rows[0].layout if best else None,
            verdict=ranking.verdict_of(rows),
            layouts=rows,
            spec=structs.replace(spec, devices=device_count(spec)),
            bounds=bounds_of(spec),
            official=bool(best and best.official),
            notes=tuple(notes),
            published=planned.published if planned else None,
            winner_map=planned.winner_map if planned else (),
        )


def _write_failure(folder: Path, state_dir: Path | None, error: SplitserveError) -> Path:
    """One file with the error and the end of every process's log."""
    parts = [str(error)]
    for log in sorted(state_dir.glob("logs/*")) if state_dir else ():
        tail = log.read_bytes()[-8000:].decode(errors="replace")
        parts.append(f"==> {log.relative_to(folder)}\n{tail}")
    write_atomically(folder / "failure.log", "\n\n".join(parts) + "\n")
    return folder / "failure.log"
