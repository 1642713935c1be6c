"""A folder of performance trials, as `bench` leaves one and `sweep` leaves one for each layout."""

from pathlib import Path

from harness.mlperf.rules import ignores_bounds
from harness.mlperf.verdict import Trial
from splitserve.config.deployment import Basis
from splitserve.config.spec import Spec

TRIAL_FILE = "trial.json"
PERFORMANCE_FILE = "performance.json"


class Performance(Trial, frozen=True, kw_only=True):
    """The trial that stands as the folder's result, with its spec and workload."""

    basis: Basis
    spec: Spec
    workload_digest: str
    departures: tuple[str, ...]  # from MLPerf's own settings
    logs: str  # the trial's folder, beside this file
    layout: str | None = None
    trials: tuple[Trial, ...] = ()  # the whole search

    @property
    def passed(self) -> bool:
        return self.valid or (self.outcome == "too slow" and ignores_bounds(self.spec))


def layout_folder(sweep_folder: Path, layout: str) -> Path:
    return sweep_folder / "layouts" / layout
