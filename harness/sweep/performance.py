"""Records the trial that stands as the result of a search, with what makes it unofficial."""

from msgspec import structs

from deploy.backends import backend_of
from harness.mlperf import rules
from harness.mlperf.records import PERFORMANCE_FILE, Performance, layout_folder
from harness.mlperf.verdict import departures
from harness.sweep.search import SearchResult
from harness.sweep.trial_folders import TrialFolders
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.files import to_json
from splitserve.output_folder import OutputFolder


def record_performance(
    out: OutputFolder,
    spec: Spec,
    workload: Workload,
    found: SearchResult,
    layout: str | None = None,
    notes: tuple[str, ...] = (),
) -> Performance:
    folder, trial = layout_folder(out.path, layout) if layout else out.path, found.shown
    assert trial
    spec = structs.replace(spec, concurrency=trial.concurrency, sessions=trial.sessions)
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
    out.write(folder / PERFORMANCE_FILE, to_json(performance))
    return performance


def unofficial_note(
    spec: Spec, workload: Workload, *, prefix_caching: bool = False
) -> tuple[str, ...]:
    differing = departures(spec, workload, prefix_caching=prefix_caching)
    if not differing:
        return ()
    note = f"Unofficial: this differs from an MLPerf run in its {', '.join(differing)}."
    if spec.percentile < 99 and spec.scenario != "offline" and not rules.num_clients(spec):
        note += (
            f" Bounds at p{spec.percentile:g} are a quick setting: "
            f"VALID at p99 needs {rules.min_queries(0, 99.0)} queries."
        )
    return (note,)
