"""One trial, or one search, against an endpoint that someone else runs."""

import shutil
from dataclasses import replace
from pathlib import Path
from time import monotonic

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import USER_CONF
from harness.mlperf.logs import DETAIL_FILE, SUMMARY_FILE
from harness.mlperf.progress import Say
from harness.mlperf.records import Performance, TrialFolders, locked_folder
from harness.mlperf.trial import TrialOptions
from harness.sweep.budget import format_duration, parse_budget, trial_seconds
from harness.sweep.rate_search import (
    Deadline,
    OutOfTime,
    RateSearch,
    SearchResult,
    attempts_on,
    record_performance,
    unofficial_note,
)
from harness.sweep.search import StopReason
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.errors import BadInput, RunFailed


def bench(
    endpoint: Endpoint,
    spec: Spec,
    workload: Workload,
    folder: Path,
    *,
    qps: float | None,
    start_qps: float | None,
    options: TrialOptions,
    say: Say,
) -> Performance:
    """Earlier trials in the folder are kept but not used, since the endpoint may have changed."""
    budget_s = parse_budget(spec.budget)
    end_s = monotonic() + budget_s
    with locked_folder(folder):
        search = RateSearch(
            spec=spec,
            workload=workload,
            folders=TrialFolders(folder),
            attempt=attempts_on(endpoint, workload),
            options=replace(options, stops_early=qps is None),
            deadline=Deadline(end_s, end_s, end_s),
            say=say,
        )
        found = _once(search, qps, budget_s) if qps else search.run([], start_qps)
        if not found.trials:
            raise RunFailed(f"no trial fits in a budget of {format_duration(budget_s)}")
        notes = unofficial_note(spec, workload)
        if found.stop_reason is not StopReason.CONVERGED:
            notes += (f"The search ended because {found.stop_reason}.",)
        performance = record_performance(folder, spec, workload, found, notes=notes)
        for name in (SUMMARY_FILE, DETAIL_FILE, USER_CONF):
            (folder / name).unlink(missing_ok=True)
            if (source := folder / performance.logs / name).exists():
                shutil.copyfile(source, folder / name)
        return performance


def _once(search: RateSearch, qps: float, budget_s: float) -> SearchResult:
    expected_s = trial_seconds(search.spec, search.workload, qps, None)
    search.say(f"The run should take about {format_duration(expected_s)}.")
    try:
        return SearchResult((search.trial(qps),), StopReason.CONVERGED)
    except OutOfTime:
        raise BadInput(
            f"the run did not end within the budget of {format_duration(budget_s)}"
        ) from None
