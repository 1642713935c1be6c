"""One layout's part of a sweep: its trials and settings on disk, and its row of the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from harness.mlperf.progress import Say
from harness.mlperf.records import layout_folder
from harness.mlperf.rules import runs_sessions
from harness.mlperf.trial import TrialOptions
from harness.mlperf.verdict import Trial
from harness.results import LayoutResult
from harness.sweep import ranking, store
from harness.sweep.candidates import Candidate, settings_of
from harness.sweep.confirmation import confirm, next_confirming_load
from harness.sweep.deadline import Deadline, OutOfTime
from harness.sweep.deployment import deployment_of, fitted_to
from harness.sweep.performance import record_performance
from harness.sweep.rate_search import RateSearch
from harness.sweep.search import SearchResult, StopReason, result_so_far
from harness.sweep.trial_folders import TrialFolders
from harness.sweep.trial_runner import TrialRunner
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, SplitserveError
from splitserve.output_folder import OutputFolder

_CONFIRMATION_FOLDER = "confirmation"


class LayoutRun:
    """`startup_s` is the time that the latest launch took; None until there has been one."""

    def __init__(
        self, candidate: Candidate, spec: Spec, workload: Workload, out: OutputFolder, say: Say
    ) -> None:
        self.name = candidate.layout
        self.candidate = candidate
        self._spec = spec
        self._workload = workload
        self._out = out
        self._folder = layout_folder(out.path, self.name)
        self._say: Say = lambda line: say(f"{self.name} {line}")
        self._failure: tuple[str, str] | None = None  # what became of it, and the error
        self.found = self._stored()
        self._settings = self._first_settings()
        self.startup_s: float | None = None

    @property
    def is_pending(self) -> bool:
        can_run = self.candidate.deployment is not None and self._failure is None
        return can_run and self.found.stop_reason is StopReason.OUT_OF_TIME

    @property
    def awaits_confirmation(self) -> bool:
        best = self.found.best
        if best is None or self._failure or self.candidate.deployment is None:
            return False
        return next_confirming_load(best, self.confirming_trials(), self._spec) is not None

    def confirming_trials(self) -> list[Trial]:
        """Here `valid` means that the trial confirms the result."""
        trials = TrialFolders(self._confirmation_folder()).finished() if self.found.best else []
        if not self.found.ignores_bounds:
            return trials
        return [structs.replace(t, valid=t.outcome in ("valid", "too slow")) for t in trials]

    def measure(self, deadline: Deadline, usual_startup_s: float) -> None:
        if not self.found.trials:
            self._settings = settings_of(self.candidate, self._spec, self._workload)
            store.write_settings(self._out, self._folder, self._settings)
        layout, settings = parse_layout(self.name), self._settings
        deployment = deployment_of(self._spec, layout, self._workload, settings.groups)
        try:
            with self._search(deployment, self._folder, deadline, usual_startup_s) as search:
                start = None
                if predicted := settings.predicted:
                    start = predicted.sessions if search.by_sessions else predicted.qps
                search.run(list(self.found.trials), start)
        finally:
            self.found = self._stored()
            if self.found.trials:
                record_performance(self._out, self._spec, self._workload, self.found, self.name)

    def confirm(self, deadline: Deadline, usual_startup_s: float) -> None:
        best = self.found.best
        assert best
        layout, groups = parse_layout(self.name), self._groups_to_deploy()
        deployment = deployment_of(self._spec, layout, self._workload, groups, benchmark=False)
        folder = self._confirmation_folder()
        with self._search(deployment, folder, deadline, usual_startup_s) as search:
            confirm(replace(search, say=lambda line: self._say(f"confirmation {line}")), best)

    def row(self) -> LayoutResult:
        spec, candidate, settings = self._spec, self.candidate, self._settings
        row = ranking.empty_row(
            spec, self.name, "not measured: no time was left", settings.predicted
        )
        row = ranking.with_trials(row, spec, self.found)
        confirming = self.confirming_trials()
        row = structs.replace(
            row,
            groups=self._groups_to_deploy(),
            tuned=settings.tuned,
            confirmed=confirming[-1].as_point() if confirming else None,
        )
        if candidate.refusal:
            return structs.replace(row, limited_by="it cannot run", error=candidate.refusal)
        if self._failure is None:
            return row
        what, error = self._failure
        return structs.replace(
            row,
            limited_by=row.limited_by if row.valid else f"{what}: {error.splitlines()[0]}",
            error=error,
            log=str((self._folder / store.FAILURE_FILE).relative_to(self._out.path)),
        )

    def _stored(self) -> SearchResult:
        return result_so_far(TrialFolders(self._folder).finished(), self._spec)

    def _first_settings(self) -> store.Settings:
        deployment, predicted = self.candidate.deployment, self.candidate.predicted
        if not self.found.trials:
            groups = deployment.groups if deployment else ()
            return store.Settings(groups=groups, predicted=predicted)
        # A newer plan may choose other settings, which would make the trials another layout's.
        stored = store.read_settings(self._folder)
        return structs.replace(stored, predicted=stored.predicted or predicted)

    def _confirmation_folder(self) -> Path:
        """Inside the best trial's, so that a better one found later is confirmed anew."""
        assert self.found.best
        return TrialFolders(self._folder).folder_of(self.found.best) / _CONFIRMATION_FOLDER

    def _groups_to_deploy(self) -> tuple[WorkerGroup, ...]:
        """The settings that were measured, with the load of the best trial."""
        groups, best = self._settings.groups, self.found.best
        if best is None:
            return groups
        if not store.has_settings(folder := self._confirmation_folder()):
            fitted = fitted_to(best, self._spec, groups)
            store.write_settings(self._out, folder, store.Settings(groups=fitted))
        return store.read_settings(folder).groups

    @contextmanager
    def _search(
        self, deployment: Deployment, folder: Path, deadline: Deadline, usual_startup_s: float
    ) -> Iterator[RateSearch]:
        """A failure that is this layout's own is recorded, and does not end the sweep."""
        runner = TrialRunner(deployment, self._workload, self._folder, deadline, self._say)
        try:
            yield RateSearch(
                spec=self._spec,
                workload=self._workload,
                folders=TrialFolders(folder),
                run_trial=runner.run_trial,
                options=TrialOptions(
                    stops_early=True, waits_when_busy=self._spec.scenario == "offline"
                ),
                deadline=deadline,
                say=self._say,
                by_sessions=runs_sessions(self._spec, self._workload),
                predicted=self._settings.predicted,
                startup_s=lambda: 0.0 if runner.is_running else usual_startup_s,
            )
        except OutOfTime:
            pass
        except SplitserveError as error:
            if isinstance(error, BadInput) and runner.is_running:
                raise  # the workload or the folder is at fault, as it would be for every layout
            self._say(f"cannot run: {error}")
            what = "it failed while being measured" if runner.has_served else "it did not start"
            self._failure = (what, str(error))
            report = "\n\n".join((str(error), *runner.log_tails()))
            self._out.write(self._folder / store.FAILURE_FILE, report + "\n")
        finally:
            runner.close()
            self.startup_s = runner.startup_s or self.startup_s
