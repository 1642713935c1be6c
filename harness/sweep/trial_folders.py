"""The numbered folders that hold the trials of a `bench`, or of one layout of a sweep."""

import re
from pathlib import Path

from harness.mlperf.records import TRIAL_FILE
from harness.mlperf.verdict import Trial
from splitserve.files import read_json, write_json

_TRIAL_FOLDER = re.compile(r"trial-(\d+)")


class TrialFolders:
    """Each trial has a new folder, so none replaces a file. It ends by writing `trial.json`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def finished(self) -> list[Trial]:
        return [read_json(each / TRIAL_FILE, Trial) for each in self._finished_folders()]

    def begin(self) -> Path:
        """The next trial's folder, which does not exist yet."""
        last = max((number for number, _ in self._numbered()), default=0)
        return self._folder / f"trial-{last + 1:02d}"

    def finish(self, folder: Path, trial: Trial) -> None:
        write_json(folder / TRIAL_FILE, trial)

    def folder_of(self, trial: Trial) -> Path:
        """From the newest, since a bench's older folders may hold anything."""
        newest_first = reversed(self._finished_folders())
        return next(each for each in newest_first if read_json(each / TRIAL_FILE, Trial) == trial)

    def _finished_folders(self) -> list[Path]:
        return [each for _, each in self._numbered() if (each / TRIAL_FILE).exists()]

    def _numbered(self) -> list[tuple[int, Path]]:
        named = ((_TRIAL_FOLDER.fullmatch(each.name), each) for each in self._folder.glob("*"))
        return sorted((int(match[1]), each) for match, each in named if match)
