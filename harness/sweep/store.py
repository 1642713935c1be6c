"""A sweep's folder. It records its spec, so that a second run resumes only the same sweep.

sweep.json                     the spec and the workload's digest
doctor.json                    the machine's condition
layouts/2A/settings.json       the engine settings that all its trials share
layouts/2A/trial-01/           LoadGen's logs, and trial.json once the trial has ended
layouts/2A/trial-03/confirmation/   the settings to deploy, and their trials
layouts/2A/launch-1/logs/      the workers' logs
"""

from pathlib import Path

import msgspec

from harness.mlperf.records import PERFORMANCE_FILE, TRIAL_FILE
from harness.models import with_prefix_caching
from harness.results import REPORT_FILES, RESULTS_FILE, LoadPoint
from harness.workload.workload import Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import read_json, to_json
from splitserve.output_folder import OutputFolder

DOCTOR_FILE, FAILURE_FILE = "doctor.json", "failure.log"
_SWEEP_FILE, _SETTINGS_FILE, _LAYOUTS = "sweep.json", "settings.json", "layouts"
_TOP_FILES = (*REPORT_FILES, RESULTS_FILE, DOCTOR_FILE, _SWEEP_FILE)
_LAYOUT_FILES = (_SETTINGS_FILE, PERFORMANCE_FILE, FAILURE_FILE)
# These keys do not alter a trial. The workload counts by its content, not its name.
_FREE_KEYS = (
    *("layouts", "budget", "precision", "price", "devices", "oversubscribe"),
    *("workload", "columns", "host", "port", "no_auth", "replicas", "served_model_name"),
    "share_cache_between_users",
)


class _Identity(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    spec: Spec
    workload_digest: str


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    groups: tuple[WorkerGroup, ...]
    tuned: bool | None = None
    predicted: LoadPoint | None = None  # with these settings


def sweep_folder(folder: Path) -> OutputFolder:
    """The `--out` of a sweep, checked."""
    out = OutputFolder(folder, "sweep")
    names: list[str | Path] = [*_TOP_FILES]
    if (folder / _SWEEP_FILE).exists():
        layouts = (each for each in sorted(out.path.glob(f"{_LAYOUTS}/*")) if each.is_dir())
        names += [layout / name for layout in layouts for name in _LAYOUT_FILES]
    else:  # what is in there would be taken for this sweep's trials
        names.append(_LAYOUTS)
    adopt = out.predates_record(_SWEEP_FILE, lambda file: read_json(file, _Identity))
    out.check(names, adopt=adopt)
    return out


def open_sweep(out: OutputFolder, spec: Spec, workload: Workload, *, fresh: bool) -> None:
    """Refuse a folder that holds trials of something else, unless `fresh` sets them aside."""
    folder = out.path
    if any(folder.glob(f"{_LAYOUTS}/*/trial-*/{TRIAL_FILE}")):
        if fresh:
            for name in (_LAYOUTS, *_TOP_FILES):
                out.set_aside(name)
        elif changes := _changes(read_json(folder / _SWEEP_FILE, _Identity), spec, workload):
            raise BadInput(
                f"the spec has changed since the sweep in {folder}: {'; '.join(changes)}. "
                "Give another --out, or add --fresh to set the earlier trials aside"
            )
    out.write(_SWEEP_FILE, to_json(_Identity(spec=spec, workload_digest=workload.digest)))


def has_settings(folder: Path) -> bool:
    return (folder / _SETTINGS_FILE).exists()


def read_settings(folder: Path) -> Settings:
    return read_json(folder / _SETTINGS_FILE, Settings)


def write_settings(out: OutputFolder, folder: Path, settings: Settings) -> None:
    out.write(folder / _SETTINGS_FILE, to_json(settings))


def _changes(earlier: _Identity, spec: Spec, workload: Workload) -> list[str]:
    before, now = _settled(earlier.spec), _settled(spec)
    changes = [
        f"{key} was {_shown(before[key])} and is {_shown(now[key])}"
        for key in now
        if before[key] != now[key] and key not in _FREE_KEYS
    ]
    # Sharing a device changes a layout's speed; having more to spare does not.
    if (spec.oversubscribe or earlier.spec.oversubscribe) and earlier.spec.devices != spec.devices:
        changes.append(f"devices was {_shown(earlier.spec.devices)} and is {_shown(spec.devices)}")
    if earlier.workload_digest != workload.digest:
        changes.append("the workload's requests differ")
    return changes


def _settled(spec: Spec) -> dict[str, object]:
    decided = with_prefix_caching(spec, default=False)  # a stored spec may be older than the key
    return msgspec.structs.asdict(decided) | {"backend": spec.resolved_backend}


def _shown(value: object) -> str:
    return "not set" if value is None else msgspec.json.encode(value).decode()
