"""The planner's cross-validated errors against InferenceX's results, beside aiconfigurator's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.planner_fit.cross_validation import errors_of
from benchmarks.planner_fit.serving_results import ServingReplay
from benchmarks.planner_fit.split_choice import right_choices
from harness.plan.costs.calibration import Correction
from harness.plan.costs.fitted import Constants, Edges
from harness.plan.costs.gpu_machine import kind_of
from harness.plan.costs.steady import Floats

_HEADER = ("Rows", "Prediction", "Count", "Tokens/s", "TPOT", "TTFT", "Within the range")
_CHOICE_HEADER: tuple[str, ...] = (
    "Aggregated or split, picked rightly",
    "Same engine",
    "Any engine",
)


@dataclass(frozen=True)
class Predictions:
    name: str
    errors: Floats  # NaN where there is no prediction
    is_in_range: Floats | None = None


def ours(
    name: str,
    replays: Sequence[ServingReplay],
    constants: Sequence[Constants],
    edges: Sequence[Edges],
) -> Predictions:
    def is_in_range(replay: ServingReplay, each: Constants, its_edges: Edges) -> bool:
        factors = its_edges[kind_of(replay.machine.config)][replay.kernels]
        high, low = (replay.simulated(each, Correction.of(factor))[0] for factor in factors)
        return bool(low <= replay.measured[0] <= high)

    held = np.array(list(map(is_in_range, replays, constants, edges)), np.float64)
    return Predictions(name, errors_of(replays, constants), held)


def table(replays: Sequence[ServingReplay], predictions: Sequence[Predictions]) -> str:
    """Markdown: median errors for each model, and then the choices between split and not."""
    lines = [_HEADER, ("---",) * len(_HEADER), *_error_lines(replays, predictions)]
    choices = [_CHOICE_HEADER, ("---",) * len(_CHOICE_HEADER)]
    rows, measured = [each.row for each in replays], np.array([each.measured for each in replays])
    for each in predictions:
        both = (right_choices(rows, measured, measured + each.errors, by) for by in (True, False))
        choices.append((each.name, *(f"{sum(right)} of {len(right)}" for right in both)))
    return "\n".join(
        "".join(f"| {' | '.join(cells)} |\n" for cells in part) for part in (lines, choices)
    )


def _error_lines(
    replays: Sequence[ServingReplay], predictions: Sequence[Predictions]
) -> Iterator[tuple[str, ...]]:
    names = np.array([each.row.name + ", split" * bool(each.layout.prefill) for each in replays])
    for name, among in (
        *((name, names == name) for name in np.unique(names)),
        ("All", names != ""),
    ):
        for each in predictions:
            chosen = among & ~np.isnan(each.errors[:, 0])
            if chosen.any():
                medians = np.median(np.abs(np.expm1(each.errors[chosen])), axis=0)
                held = "" if each.is_in_range is None else f"{each.is_in_range[chosen].mean():.0%}"
                cells = (f"{median:.1%}" for median in medians)
                yield (name, each.name, str(chosen.sum()), *cells, held)
