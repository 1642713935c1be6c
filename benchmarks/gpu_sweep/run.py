"""Plan both layouts, search `1A`'s rate and load `1P+1D`, with the parts of `splitserve sweep`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_sweep import plans
from benchmarks.gpu_sweep.results import Comparison, LayoutReport, Point, Results
from deploy.backends import backend_of
from harness.mlperf.progress import to_stderr
from harness.mlperf.trial import TrialOptions
from harness.mlperf.verdict import Trial
from harness.models import bounds_of
from harness.sweep.deadline import BudgetClock, Deadline, OutOfTime
from harness.sweep.rate_search import RateSearch
from harness.sweep.search import StopReason
from harness.sweep.trial_folders import TrialFolders
from harness.sweep.trial_runner import TrialRunner
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, SplitserveError

_SPLIT_SHARE = 0.3  # of the budget, for two workers to start and for one trial


@dataclass
class GpuSweep:
    """Adds to `results` as it goes, so that they hold what was measured however it ends."""

    results: Results
    save: Callable[[], None]
    folder: Path
    clock: BudgetClock
    budget_s: float

    def run(self, spec: Spec) -> None:
        split_spec, gpu = plans.split_spec(spec), self.results.gpu
        whole, split = self.results.layouts = [
            LayoutReport(layout=each.layouts[0], bounds=bounds_of(each))
            for each in (spec, split_spec)
        ]
        with self.timed("planning"):
            workload = load_workload(spec)
            whole_plan = plans.planned(spec, workload, gpu)
            try:
                split_plan = plans.planned(split_spec, workload, gpu)
            except BadInput as error:
                split.fits, split.ending = False, f"not run, since {error}"
        if not (limit := whole_plan.limit).valid:
            raise BadInput(f"{whole.layout} is predicted to meet the bounds at no rate")
        whole.planned_limit = Point.of(limit, "predicted")

        # Until the search has a valid trial, it may take the split's time too.
        until_s = self.budget_s * (1 - _SPLIT_SHARE * split.fits)
        with self._serving(spec, whole_plan, whole, until_s) as search:
            whole.ending = search.run([], limit.qps).stop_reason
        if not split.fits:
            return
        qps = plans.split_rate(
            split_spec, split_plan.deployment, workload, (whole.best or limit).qps
        )
        with self._serving(split_spec, split_plan, split, self.budget_s) as search:
            search.trial(qps)
            split.ending = "one trial, with both workers on one device"

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        to_stderr(f"{self.clock.now_s():.0f} s: {part}")
        began_s = self.clock.now_s()
        try:
            yield
        finally:
            self.results.measured_s[part] = self.clock.now_s() - began_s

    @contextmanager
    def _serving(
        self, spec: Spec, plan: plans.Plan, report: LayoutReport, until_s: float
    ) -> Iterator[RateSearch]:
        """A layout's failure is recorded, and does not end the run."""
        deployment, workload = plan.deployment, load_workload(spec)
        folder, basis = self.folder / report.layout, backend_of(spec).basis
        deadline = Deadline(self.clock, until_s, self.budget_s, self.budget_s)
        runner = TrialRunner(deployment, workload, folder, deadline, to_stderr)
        report.groups, report.ending = deployment.groups, "unfinished"

        def run_trial(spec: Spec, qps: float, folder: Path, options: TrialOptions) -> Trial:
            predicted = plans.prediction(spec, deployment, workload, qps)
            trial = runner.run_trial(spec, qps, folder, options)
            report.trials.append(
                Comparison(
                    outcome=trial.outcome,
                    reason=trial.reason,
                    notes=trial.notes,
                    found=Point.of(trial, basis) if trial.has_figures else None,
                    predicted=Point.of(predicted, "predicted"),
                )
            )
            if not trial.has_figures:
                report.log_tails = runner.log_tails()
            self.save()
            return trial

        try:
            with self.timed(report.layout):
                yield RateSearch(
                    spec=spec,
                    workload=workload,
                    folders=TrialFolders(folder),
                    run_trial=run_trial,
                    options=TrialOptions(stops_early=report.planned_limit is not None),
                    deadline=deadline,
                    say=to_stderr,
                    predicted=plan.limit,
                )
        except OutOfTime:
            report.ending = StopReason.OUT_OF_TIME
        except SplitserveError as error:
            # The folder is temporary. What is left of a log's path names it in `log_tails`.
            report.ending = f"failed, since {error}".replace(f"{folder}/", "")
        finally:
            runner.close()
            if runner.startup_s:
                self.results.measured_s[f"of which starting {report.layout}"] = runner.startup_s
            if not (report.best or report.log_tails):
                report.log_tails = runner.log_tails()
