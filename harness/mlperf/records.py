"""A folder of performance trials, as `bench` leaves one and `sweep` leaves one for each layout."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.mlperf.rules import ignores_bounds
from harness.mlperf.verdict import Trial
from splitserve.config.deployment import Basis
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import read_json, write_json

TRIAL_FILE = "trial.json"
PERFORMANCE_FILE = "performance.json"
_TRIAL_FOLDER = re.compile(r"trial-(\d+)")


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


class TrialFolders:
    """A trial is finished once its folder has `trial.json`, which is written whole and last."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def finished(self) -> list[Trial]:
        return [read_json(each / TRIAL_FILE, Trial) for each in self._finished_folders().values()]

    def begin(self) -> Path:
        """An empty folder for the next trial. What a killed one left there is removed."""
        folder = self._folder / f"trial-{max(self._finished_folders(), default=0) + 1:02d}"
        shutil.rmtree(folder, ignore_errors=True)
        return folder

    def finish(self, folder: Path, trial: Trial) -> None:
        write_json(folder / TRIAL_FILE, trial)

    def folder_of(self, trial: Trial) -> Path:
        return list(self._finished_folders().values())[self.finished().index(trial)]

    def _finished_folders(self) -> dict[int, Path]:
        found = (path.parent for path in self._folder.glob(f"trial-*/{TRIAL_FILE}"))
        named = ((_TRIAL_FOLDER.fullmatch(each.name), each) for each in found)
        return dict(sorted((int(match[1]), each) for match, each in named if match))


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other commands out of it for as long as this process lives."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise BadInput(f"cannot use {folder} as a folder: {error.strerror}") from error
    try:
        if not os.access(folder, os.W_OK):
            raise BadInput(f"cannot write to {folder}")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another splitserve command is writing to {folder}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def layout_folder(sweep_folder: Path, layout: str) -> Path:
    return sweep_folder / "layouts" / layout
