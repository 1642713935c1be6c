"""Trials against an endpoint that someone else runs: at given loads, or in a search."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import USER_CONF
from harness.mlperf.logs import DETAIL_FILE, SUMMARY_FILE
from harness.mlperf.notes import on_prompts
from harness.mlperf.prefix_cache import with_runs_kept_apart
from harness.mlperf.progress import Say
from harness.mlperf.records import PERFORMANCE_FILE, Performance
from harness.mlperf.rules import ignores_bounds, runs_sessions
from harness.mlperf.trial import TrialOptions
from harness.mlperf.verdict import Trial
from harness.report import BENCH_CSV_FILE, BENCH_PAGE_FILE, write_bench_report
from harness.sweep.budget import format_duration, parse_budget, trial_seconds
from harness.sweep.deadline import BudgetClock, Deadline, OutOfTime
from harness.sweep.performance import record_performance, unofficial_note
from harness.sweep.ranking import DEFAULT_BOUNDS_MISSED
from harness.sweep.rate_search import RateSearch, trials_against
from harness.sweep.search import SearchResult, StopReason
from harness.sweep.trial_folders import TrialFolders
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed
from splitserve.files import read_json
from splitserve.output_folder import OutputFolder

_NO_HIT_RATE_NOTE = (
    "The server's `usage` reports no cached tokens, so its hit rate is not known. vLLM reports "
    "them with --enable-prompt-tokens-details."
)
_CHAT_NOTE = (
    "On the chat route each prompt is sent as the text of one user message, and the server's "
    "chat template adds a few tokens to it."
)


@dataclass(frozen=True, kw_only=True)
class Loads:
    """One run for each load. With none, a search: of rates from `start_qps`, if given."""

    rates: Sequence[float] = ()
    concurrencies: Sequence[int] = ()
    sessions: Sequence[int] = ()
    start_qps: float | None = None

    @property
    def is_search(self) -> bool:
        return not (self.rates or self.concurrencies or self.sessions)


class BenchFolder(OutputFolder):
    """The `--out` of a bench, checked. `user_conf` is the file that the run was given."""

    def __init__(self, folder: Path, user_conf: Path | None) -> None:
        super().__init__(folder, "bench")
        # The best trial's files are copied to the top, but not over the run's own input.
        self.copies = [SUMMARY_FILE, DETAIL_FILE]
        if not user_conf or os.path.realpath(user_conf) != os.path.realpath(folder / USER_CONF):
            self.copies.append(USER_CONF)
        adopt = self.predates_record(
            PERFORMANCE_FILE, lambda file: read_json(file, Performance).layout is None
        )
        self.check((PERFORMANCE_FILE, BENCH_PAGE_FILE, BENCH_CSV_FILE, *self.copies), adopt=adopt)


def bench(
    endpoint: Endpoint,
    spec: Spec,
    workload: Workload,
    out: BenchFolder,
    loads: Loads,
    options: TrialOptions,
    say: Say,
) -> Performance:
    """Earlier trials in the folder are kept but not used, since the endpoint may have changed."""
    budget_s, clock = parse_budget(spec.budget), BudgetClock()
    is_search = loads.is_search
    with out.locked():
        notes = [_CHAT_NOTE] if endpoint.is_chat else []
        endpoint = with_runs_kept_apart(endpoint, workload)
        notes += on_prompts(endpoint, workload)
        search = RateSearch(
            spec=spec,
            workload=workload,
            folders=TrialFolders(out.path),
            run_trial=trials_against(endpoint, workload),
            options=replace(options, stops_early=is_search),
            deadline=Deadline(clock, budget_s, budget_s, budget_s),
            say=say,
            by_sessions=runs_sessions(spec, workload) and not loads.start_qps,
        )
        found = search.run([], loads.start_qps) if is_search else _run_each(search, loads)
        as_closed_loop = structs.replace(spec, concurrency=max(loads.concurrencies, default=None))
        found = replace(found, ignores_bounds=ignores_bounds(as_closed_loop))
        if (shown := found.shown) is None:
            budget = format_duration(budget_s)
            if is_search:
                raise RunFailed(f"no trial fits in a budget of {budget}")
            raise BadInput(f"the run did not end within the budget of {budget}")
        if found.best and not found.best.valid:
            notes.append(DEFAULT_BOUNDS_MISSED)
        if workload.states_sharing and shown.has_figures and shown.cache_hit_rate is None:
            notes.append(_NO_HIT_RATE_NOTE)
        as_run = structs.replace(as_closed_loop, sessions=shown.sessions)
        notes += unofficial_note(as_run, workload, prefix_caching=shown.prefix_caching)
        if found.stop_reason is not StopReason.CONVERGED:
            notes.append(
                f"The {'search' if is_search else 'runs'} ended because {found.stop_reason}."
            )
        performance = record_performance(out, spec, workload, found, notes=tuple(notes))
        for name in out.copies:
            if (source := out.path / performance.logs / name).exists():
                out.write(name, source.read_bytes())
            else:
                out.remove(name)
        write_bench_report(performance, out)
        return performance


def _run_each(search: RateSearch, loads: Loads) -> SearchResult:
    spec, workload = search.spec, search.workload
    timed = [(spec, qps) for qps in loads.rates]
    timed += [(structs.replace(spec, sessions=count), 0.0) for count in loads.sessions]
    if timed:
        total_s = sum(trial_seconds(each, workload, qps, None) for each, qps in timed)
        search.say(f"This should take about {format_duration(total_s)}.")
    trials: list[Trial] = []
    runs = [partial(search.trial, qps) for qps in loads.rates]
    runs += [partial(search.trial, 0.0, concurrency=count) for count in loads.concurrencies]
    runs += [partial(search.trial, 0.0, sessions=count) for count in loads.sessions]
    for run in runs:
        try:
            trials.append(run())
        except OutOfTime:
            return SearchResult(tuple(trials), StopReason.OUT_OF_TIME)
        except RunFailed as error:  # a heavy load may have brought the server down
            if not trials:
                raise
            search.say(str(error))
            return SearchResult(tuple(trials), StopReason.UNREACHABLE)
        if trials[-1].outcome == "refused":
            break  # it would be at any load
    return SearchResult(tuple(trials), StopReason.CONVERGED)
