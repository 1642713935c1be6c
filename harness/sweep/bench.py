"""One trial, or one search, against an endpoint that someone else runs."""

import shutil
from dataclasses import replace
from pathlib import Path
from time import monotonic

from harness.mlperf.endpoint import Endpoint
from harness.mlperf.job import USER_CONF
from harness.mlperf.logs import DETAIL_FILE, SUMMARY_FILE
from harness.mlperf.progress import Say
from harness.mlperf.records import Performance, TrialFolders, owning
from harness.mlperf.trial import Conduct
from harness.sweep.budget import parse_budget, spoken, trial_seconds
from harness.sweep.rate_search import (
    Deadline,
    Found,
    OutOfTime,
    RateSearch,
    attempts_on,
    record_performance,
    unofficial_note,
)
from harness.sweep.search import Ending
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
    conduct: Conduct,
    say: Say,
) -> Performance:
    """Earlier trials in the folder are kept but not used, since the endpoint may have changed."""
    budget_s = parse_budget(spec.budget)
    end_s = monotonic() + budget_s
    with owning(folder):
        search = RateSearch(
            spec=spec,
            workload=workload,
            folders=TrialFolders(folder),
            attempt=attempts_on(endpoint, workload),
            conduct=replace(conduct, stops_early=qps is None),
            deadline=Deadline(end_s, end_s, end_s),
            say=say,
        )
        found = _once(search, qps, budget_s) if qps else search.run([], start_qps)
        if not found.trials:
            raise RunFailed(f"no trial fits in a budget of {spoken(budget_s)}")
        notes = unofficial_note(spec, workload)
        if found.ending is not Ending.CONVERGED:
            notes += (f"The search ended because {found.ending}.",)
        performance = record_performance(folder, spec, workload, found, notes=notes)
        for name in (SUMMARY_FILE, DETAIL_FILE, USER_CONF):
            (folder / name).unlink(missing_ok=True)
            if (source := folder / performance.logs / name).exists():
                shutil.copyfile(source, folder / name)
        return performance


def _once(search: RateSearch, qps: float, budget_s: float) -> Found:
    expected_s = trial_seconds(search.spec, search.workload, qps, None)
    search.say(f"The run should take about {spoken(expected_s)}.")
    try:
        return Found((search.trial(qps),), Ending.CONVERGED)
    except OutOfTime:
        raise BadInput(f"the run did not end within the budget of {spoken(budget_s)}") from None
