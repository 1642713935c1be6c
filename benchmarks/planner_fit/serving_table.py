"""The planner's cross-validated errors against InferenceX's results, beside aiconfigurator's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.planner_fit.serving_results import ServingReplay
from benchmarks.planner_fit.split_choice import Choice, choices
from harness.plan.costs.calibration import Correction
from harness.plan.costs.fitted import Constants, Edges
from harness.plan.costs.gpu_machine import kind_of
from harness.plan.costs.steady import Floats

_HEADER = ("Rows", "Prediction", "Count", "Tokens/s", "TPOT", "TTFT", "Within the range")
_CHOICE_HEADER = (
    *("Aggregated or split", "Prediction", "Picked rightly"),
    *("Where they differ by over 10%", "Where the verdict has no doubt"),
)
_CLEAR_GAIN = np.log(1.1)

Cells = tuple[str, ...]


@dataclass(frozen=True)
class Predictions:
    name: str
    errors: Floats  # NaN where there is no prediction
    edge_errors: tuple[Floats, ...] = ()  # at the range's high end and its low one

    def of(self, rows: slice) -> "Predictions":
        ends = tuple(each[rows] for each in self.edge_errors)
        return Predictions(self.name, self.errors[rows], ends)


def edge_errors(
    replays: Sequence[ServingReplay], constants: Sequence[Constants], edges: Sequence[Edges]
) -> tuple[Floats, ...]:
    def ends(replay: ServingReplay, each: Constants, its_edges: Edges) -> list[Floats]:
        factors = its_edges[kind_of(replay.machine.config)][replay.kernels]
        return [replay.simulated(each, Correction.of(by)) - replay.measured for by in factors]

    return tuple(np.array(list(map(ends, replays, constants, edges))).swapaxes(0, 1))


def table(replays: Sequence[ServingReplay], predictions: Sequence[Predictions]) -> str:
    """Markdown: median errors for each model, and then the choices between split and not."""
    parts = (
        (_HEADER, _error_lines(replays, predictions)),
        (_CHOICE_HEADER, _choice_lines(replays, predictions)),
    )
    return "\n".join(
        "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ("---",) * len(head), *lines))
        for head, lines in parts
    )


def _parts(replays: Sequence[ServingReplay]) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    names = np.array([each.row.name for each in replays])
    is_split = np.array([bool(each.layout.prefill) for each in replays])
    yield from ((name, names == name) for name in np.unique(names))
    yield from (("Aggregated", ~is_split), ("Split", is_split), ("All", names != ""))


def _error_lines(
    replays: Sequence[ServingReplay], predictions: Sequence[Predictions]
) -> Iterator[Cells]:
    is_published = np.array([each.weights > 0 for each in replays])
    for name, among in _parts(replays):
        for each in predictions:
            chosen = among & ~np.isnan(each.errors[:, 0])
            sizes = np.abs(np.expm1(each.errors[chosen]))
            known = (
                column[has] for column, has in zip(sizes.T, is_published[chosen].T, strict=True)
            )
            medians = (f"{np.median(column):.1%}" if len(column) else "" for column in known)
            held = ""
            if each.edge_errors and chosen.any():
                high, low = (errors[chosen, 0] for errors in each.edge_errors)
                held = f"{((low <= 0) & (high >= 0)).mean():.0%}"
            yield (name, each.name, str(chosen.sum()), *medians, held)


def _choice_lines(
    replays: Sequence[ServingReplay], predictions: Sequence[Predictions]
) -> Iterator[Cells]:
    rows, measured = [each.row for each in replays], np.array([each.measured for each in replays])
    is_split = np.array([[bool(row.prefill_workers)] for row in rows])
    for name, by_engine in (("Same engine", True), ("Any engine", False)):
        for each in predictions:
            found = choices(rows, measured, measured + each.errors, by_engine)
            # As in the verdict: neither kind, moved to an end of its range, changes the answer.
            moved = [
                choices(rows, measured, measured + np.where(kind, end, each.errors), by_engine)
                for end in each.edge_errors
                for kind in (is_split, ~is_split)
            ]
            settled = [
                one
                for one, *others in zip(found, *moved, strict=True)
                if others and all(other.is_right == one.is_right for other in others)
            ]
            clear = [one for one in found if abs(one.measured) > _CLEAR_GAIN]
            yield (name, each.name, *map(_right, (found, clear, settled)))


def _right(found: Sequence[Choice]) -> str:
    return f"{sum(each.is_right for each in found)} of {len(found)}" if found else ""
