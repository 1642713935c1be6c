"""Records the trial that stands as the result of a search, with what makes it unofficial."""

from pathlib import Path

from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf import rules
from harness.mlperf.records import PERFORMANCE_FILE, Performance, TrialFolders
from harness.mlperf.verdict import departures
from harness.sweep.search import SearchResult
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.files import write_json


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
    spec = structs.replace(spec, concurrency=trial.concurrency)
    performance = Performance(
        **structs.asdict(structs.replace(trial, notes=(*trial.notes, *notes))),
        basis=backend_of(spec).basis,
        spec=spec,
        workload_digest=workload.digest,
        departures=tuple(departures(spec, workload, prefix_caching=trial.prefix_caching)),
        logs=TrialFolders(folder).folder_of(trial).name,
        layout=layout,
        trials=found.trials,
    )
    write_json(folder / PERFORMANCE_FILE, performance)
    return performance


def unofficial_note(
    spec: Spec, workload: Workload, *, prefix_caching: bool = False
) -> tuple[str, ...]:
    differing = departures(spec, workload, prefix_caching=prefix_caching)
    if not differing:
        return ()
    note = f"Unofficial: this differs from an MLPerf run in its {', '.join(differing)}."
    if spec.percentile < 99 and spec.scenario != "offline" and not spec.concurrency:
        note += (
            f" Bounds at p{spec.percentile:g} are a quick setting: "
            f"VALID at p99 needs {rules.min_queries(0, 99.0)} queries."
        )
    return (note,)
