"""Pairs each scenario's performance run with its accuracy run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.mlperf.accuracy import ACCURACY_RECORD, Accuracy
from harness.mlperf.logs import SUMMARY_FILE
from harness.mlperf.records import PERFORMANCE_FILE, Performance, layout_folder
from harness.models import checkpoint_of, weights_of
from harness.results import RESULTS_FILE, read_results
from splitserve.errors import BadInput
from splitserve.files import read_json


@dataclass(frozen=True)
class Pair:
    folder: Path
    performance: Performance
    accuracy_folder: Path
    accuracy: Accuracy

    @property
    def scenario(self) -> str:
        return self.performance.spec.scenario


def pair_runs(folders: Sequence[Path]) -> list[Pair]:
    """Each folder is the `--out` of `sweep`, `bench` or `accuracy`, or of one of each."""
    timed: dict[str, Path] = {}
    scored: dict[str, Path] = {}
    for folder in folders:
        timed_folder = _timed_folder(folder)
        is_scored = (folder / ACCURACY_RECORD).is_file()
        if not (timed_folder or is_scored):
            raise BadInput(f"{folder} is not the --out of a finished sweep, bench or accuracy run")
        if timed_folder:
            _add(timed, _performance(timed_folder).spec.scenario, timed_folder, "performance")
        if is_scored:
            _add(scored, _accuracy(folder).spec.scenario, folder, "accuracy")
    for scenario in sorted(timed.keys() ^ scored.keys()):
        command = "accuracy" if scenario in timed else "sweep` or `bench"
        raise BadInput(
            f"{scenario} needs both a performance and an accuracy run: "
            f"add the folder of `splitserve {command}` with --scenario {scenario}"
        )
    pairs = [
        Pair(folder, _performance(folder), scored[scenario], _accuracy(scored[scenario]))
        for scenario, folder in timed.items()
    ]
    for pair in pairs:
        _check(pair, pairs[0])
    return pairs


def _performance(folder: Path) -> Performance:
    return read_json(folder / PERFORMANCE_FILE, Performance)


def _accuracy(folder: Path) -> Accuracy:
    return read_json(folder / ACCURACY_RECORD, Accuracy)


def _timed_folder(folder: Path) -> Path | None:
    if (folder / PERFORMANCE_FILE).is_file():
        return folder
    if not (folder / RESULTS_FILE).is_file():
        return None
    results = read_results(folder)
    if results.basis != "measured":
        raise BadInput(f"{folder} holds {results.basis} results, and only measured ones count")
    if results.best is None:
        raise BadInput(f"the sweep in {folder} found no valid layout")
    return layout_folder(folder, results.best)


def _add(runs: dict[str, Path], scenario: str, folder: Path, kind: str) -> None:
    if runs.setdefault(scenario, folder).resolve() != folder.resolve():
        raise BadInput(f"{runs[scenario]} and {folder} both hold {scenario}'s {kind} run: give one")


def _check(pair: Pair, first: Pair) -> None:
    timed, scored, where = pair.performance, pair.accuracy, pair.accuracy_folder
    if timed.basis != "measured":
        raise BadInput(f"{pair.folder} holds an {timed.basis} run, and only measured ones count")
    if not timed.valid:
        raise BadInput(f"the run in {pair.folder} is not valid: {timed.reason}")
    if not (pair.folder / timed.logs / SUMMARY_FILE).is_file():
        raise BadInput(f"the run in {pair.folder} has no LoadGen log; a replayed trace makes none")
    if not (scored.scores and scored.test06):
        raise BadInput(f"{where} lacks {'TEST06' if scored.scores else 'scores'}: run both")
    if scored.passed is False:
        raise BadInput(
            f"the run in {where} failed {'its gate' if scored.test06.passed else 'TEST06'}"
        )
    differences = {
        "model": (checkpoint_of(timed.spec), checkpoint_of(scored.spec)),
        "weights": (weights_of(timed.spec), weights_of(scored.spec)),
        "workload": (timed.workload_digest, scored.workload_digest),
        "layout": (timed.layout or scored.layout, scored.layout or timed.layout),
    }
    for name, (ours, theirs) in differences.items():
        if ours != theirs:
            raise BadInput(f"{pair.folder} and {where} differ in {name}: {ours} and {theirs}")
    if timed.spec.model != first.performance.spec.model:
        raise BadInput(f"{first.folder} and {pair.folder} are of two models: lay out each in turn")
