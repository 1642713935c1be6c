"""A sweep: plan, measure each layout in turn, confirm the winner, and keep the results on disk."""

import math
from pathlib import Path

from msgspec import structs

from deploy.backends import backend_of
from deploy.doctor import Findings
from deploy.launch import check_machine
from harness.doctor import examine_machine
from harness.gpus import device_count
from harness.mlperf.progress import Say, to_stderr
from harness.mlperf.rules import (
    check_closed_loop,
    check_sessions,
    for_mlperf_run,
    num_clients,
    run_rules,
)
from harness.mlperf.verdict import load_in_words
from harness.models import bounds_of
from harness.plan.api import plan
from harness.plan.from_spec.streaming import streaming_for
from harness.report import write_report
from harness.resolve import localize
from harness.results import Results, store_results
from harness.sweep import ranking, store
from harness.sweep.budget import (
    TimeEstimate,
    format_duration,
    parse_budget,
    time_share,
    trial_seconds,
    usual_trials,
)
from harness.sweep.candidates import candidates
from harness.sweep.confirmation import confirmation_in_words
from harness.sweep.deadline import BudgetClock, Deadline
from harness.sweep.layout_run import LayoutRun
from harness.sweep.performance import unofficial_note
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, SplitserveError
from splitserve.files import read_json, to_json
from splitserve.output_folder import OutputFolder

_CPU_MAP_S = 60.0  # ample for the profiles that a winner map needs
_SLOW_STARTUP_S = 60.0
_MOST_RESERVED = 0.1  # of the budget, for the winner's confirmation


def sweep(spec: Spec, folder: Path, say: Say = to_stderr, *, fresh: bool = False) -> Results:
    clock, budget_s = BudgetClock(), parse_budget(spec.budget)
    check_closed_loop(spec)
    if spec.replicas > 1 and num_clients(spec):
        raise BadInput(
            f"a sweep starts one replica, and replicas is {spec.replicas}: leave that out, and "
            f"give one replica's share as {'--sessions' if spec.sessions else '--concurrency'}"
        )
    out = store.sweep_folder(folder)
    workload = load_workload(spec)
    check_sessions(spec, workload)
    spec = for_mlperf_run(spec, workload)
    with out.locked():
        store.open_sweep(out, spec, workload, fresh=fresh)
        say("Planning")
        return _Sweep(spec, workload, out, clock, budget_s, say).run()


class _Sweep:
    def __init__(
        self,
        spec: Spec,
        workload: Workload,
        out: OutputFolder,
        clock: BudgetClock,
        budget_s: float,
        say: Say,
    ) -> None:
        self._spec = spec
        self._workload = workload
        self._out = out
        self._clock = clock
        self._budget_s = budget_s
        self._say = say
        found, self._plan = candidates(spec, workload, say)
        self._layouts = [LayoutRun(each, spec, workload, out, say) for each in found]
        self._warnings: tuple[str, ...] = ()

    def run(self) -> Results:
        pending = self._pending()
        self._exempt_slow_startups(pending)
        self._announce(pending)
        if pending:
            deployment = pending[0].candidate.deployment
            assert deployment
            # A missing engine or checkpoint would fail every layout.
            check_machine(deployment)
            localize(deployment)
        self._see_doctor(again=bool(pending))
        try:
            while self._measure_each(pending):  # the time that one layout leaves goes to the others
                pending = sorted(self._pending(), key=lambda each: bool(each.found.best))
            self._confirm_winner()
            self._add_cpu_map()
        finally:  # what was measured before Ctrl-C is reported too
            results = self._store()
        return results

    def _store(self) -> Results:
        results = self._results()
        store_results(self._out, results)
        write_report(results, self._out)
        return results

    @property
    def _left_s(self) -> float:
        return self._budget_s - self._clock.now_s()

    @property
    def _startup_s(self) -> float:
        """What the next launch is expected to take from the budget."""
        if not self._clock.counts_startups:
            return 0.0
        timed = [each.startup_s for each in self._layouts if each.startup_s]
        return sum(timed) / len(timed) if timed else backend_of(self._spec).usual_startup_s

    def _pending(self) -> list[LayoutRun]:
        return [each for each in self._layouts if each.is_pending]

    def _exempt_slow_startups(self, pending: list[LayoutRun]) -> None:
        """Otherwise a short budget would be spent on loading engines, and measure nothing."""
        backend = backend_of(self._spec)
        num_launches = max(len(pending), 1) if self._spec.layouts else 2
        if backend.usual_startup_s >= max(_SLOW_STARTUP_S, self._budget_s / 2 / num_launches):
            self._clock.counts_startups = False
            self._say(
                f"Starting {backend.title} takes about {format_duration(backend.usual_startup_s)} "
                "a layout, which would be half the budget or more: that time is not counted."
            )

    def _announce(self, pending: list[LayoutRun]) -> None:
        if num_done := sum(len(each.found.trials) for each in self._layouts):
            self._say(f"Resuming: {num_done} finished trials are kept.")
        if not pending:
            return
        total_s = self._time_estimate(pending[0]).with_trials(1)  # the winner's confirmation
        for each in pending:
            num_trials = max(1, usual_trials(self._spec) - len(each.found.trials))
            total_s += self._time_estimate(each).with_trials(num_trials)
            predicted = each.candidate.predicted
            guess = f", predicted {load_in_words(predicted.qps, predicted)}" if predicted else ""
            self._say(f"  {each.name}{guess}")
        left = f"the budget has {format_duration(max(0.0, self._left_s))} left"
        cap = left if self._left_s < math.inf else "--budget caps it"
        self._say(f"Measuring these takes an estimated {format_duration(total_s)} ({cap}).")

    def _see_doctor(self, *, again: bool) -> None:
        path = self._out.path / store.DOCTOR_FILE
        if again:
            with self._clock.startup():  # it loads the engine too
                self._out.write(path, to_json(examine_machine(self._spec)))
        if path.exists():
            self._warnings = read_json(path, Findings).warnings
        for warning in self._warnings:
            self._say(f"Warning: {warning}")

    def _measure_each(self, pending: list[LayoutRun]) -> bool:
        """Returns whether there was time for any trial."""
        before = [each.found for each in pending]
        for place, layout in enumerate(pending):
            if (
                not layout.found.trials
                and self._time_estimate(layout).with_trials(0.5) > self._left_s
            ):
                continue  # its tuning would take time too
            layout.measure(self._deadline(pending[place:]), self._startup_s)
            self._store()
        return before != [each.found for each in pending]

    def _time_estimate(self, layout: LayoutRun) -> TimeEstimate:
        spec, workload = self._spec, self._workload
        if like := layout.found.best or layout.candidate.predicted:
            return TimeEstimate(self._startup_s, trial_seconds(spec, workload, like.qps, like))
        return TimeEstimate(self._startup_s, max(run_rules(spec, workload).min_duration_s, 20.0))

    def _deadline(self, pending: list[LayoutRun]) -> Deadline:
        if self._budget_s == math.inf:
            return Deadline(self._clock)
        # Every layout that the user named should get a result; of the plan's, the best should.
        fewest = 1 if self._spec.layouts else max(1, usual_trials(self._spec) - 1)
        now_s, estimates = self._clock.now_s(), [self._time_estimate(each) for each in pending]
        confirming_s = self._time_estimate(self._winner() or self._layouts[0]).with_trials(1.2)
        # In a tight budget the searches come first, since they decide which layout wins.
        reserved_s = confirming_s if confirming_s <= _MOST_RESERVED * self._budget_s else 0.0
        soft_s, _ = time_share(self._left_s - reserved_s, estimates, fewest)
        _, extended_s = time_share(self._left_s, estimates, fewest)
        return Deadline(self._clock, now_s + soft_s, now_s + extended_s, self._budget_s)

    def _winner(self) -> LayoutRun | None:
        merits = {each: ranking.merit(best) for each in self._layouts if (best := each.found.best)}
        return max(merits, key=merits.__getitem__, default=None)

    def _confirm_winner(self) -> None:
        if (winner := self._winner()) and winner.awaits_confirmation:
            self._say(f"Confirming {winner.name} as `deploy` writes it, with admission on")
            end_s = self._budget_s
            winner.confirm(Deadline(self._clock, end_s, end_s, end_s), self._startup_s)

    def _add_cpu_map(self) -> None:
        """The map tries workers of several cores, which must be profiled: trials come first."""
        if self._spec.device == "cpu" and self._plan and self._left_s > _CPU_MAP_S:
            try:
                self._plan = plan(self._spec, self._workload, with_map=True)
            except SplitserveError as error:
                self._say(f"The report has no winner map: {error}")

    def _results(self) -> Results:
        spec, planned, winner = self._spec, self._plan, self._winner()
        rows = ranking.ranked([each.row() for each in self._layouts], spec)
        verdict, best = ranking.verdict_of(rows, spec), winner.found.best if winner else None
        if winner and best:
            verdict += f" {confirmation_in_words(best, winner.confirming_trials())}"
        is_cached = bool(best and best.prefix_caching)
        as_run = structs.replace(spec, sessions=rows[0].sessions or spec.sessions)
        notes = [
            *self._warnings,
            *unofficial_note(as_run, self._workload, prefix_caching=is_cached),
        ]
        notes += self._workload.notes
        notes += [
            note for each in self._layouts for note in ranking.notes_on(each.name, each.found)
        ]
        if rows[0].groups:
            notes += streaming_for(structs.replace(spec, replicas=1), rows[0].groups).notes
        if spec.replicas > 1:
            notes.append(f"These figures are of one replica. `deploy` writes {spec.replicas}.")
        if self._pending() or (winner and winner.awaits_confirmation):
            notes.append("Not every search has ended: the same command goes on from here.")
        return Results(
            basis=rows[0].basis,
            best=winner.name if winner else None,
            verdict=verdict,
            layouts=rows,
            spec=structs.replace(spec, devices=device_count(spec)),
            bounds=bounds_of(spec),
            official=bool(best and best.official),
            notes=tuple(notes),
            published=planned.published if planned else None,
            winner_map=planned.winner_map if planned else (),
        )
