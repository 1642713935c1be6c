"""Predictions of each published result by a fit that never saw it, nor any result like it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.planner_fit.fitting import Fitter
from benchmarks.planner_fit.mlperf_results import MlperfReplay, mlperf_replays, read_rows
from benchmarks.planner_fit.replay import Replay
from benchmarks.planner_fit.serving_results import ServingReplay, serving_replays
from harness.plan.costs.fitted import Constants, Edges, ModelKind
from harness.plan.costs.gpu_machine import kind_of
from harness.plan.costs.steady import Floats
from splitserve.config.engines import ALL_KERNELS, Kernels

# Results that give the same answer here are left out together.
LEFT_OUT: dict[str, Callable[[Replay], str]] = {
    "GPU": lambda replay: replay.spec.device,
    "lengths": lambda replay: replay.load.workload.name,
    "layout": lambda replay: str(replay.layout),
}
_EDGE_QUANTILES = (0.075, 0.925)  # a plan's range is the middle 85% of the left-out errors
_LEAST_EDGE = 1.05  # the same run on another day can differ by this much


class Published:
    """The results in a folder that has `mlperf_results.csv` and `serving/measured.csv`."""

    def __init__(self, folder: Path) -> None:
        self.mlperf_rows = read_rows(folder / "mlperf_results.csv")
        self.mlperf: list[MlperfReplay] = mlperf_replays(self.mlperf_rows)
        self.serving, self.num_inexpressible = serving_replays(folder / "serving" / "measured.csv")

    @property
    def replays(self) -> list[Replay]:
        return [*self.serving, *self.mlperf]


def left_out_constants(fitter: Fitter, way: str, wanted: Sequence[Replay]) -> list[Constants]:
    """For each wanted replay, those fitted without any result of its GPU, lengths or layout."""
    key = LEFT_OUT[way]
    keys = np.array([key(replay) for replay in fitter.replays])
    fits = {each: fitter.without(keys == each) for each in {key(replay) for replay in wanted}}
    return [replay.constants_in(fits[key(replay)]) for replay in wanted]


def errors_of(replays: Sequence[ServingReplay], constants: Sequence[Constants]) -> Floats:
    """Logarithms of predicted over measured: tokens/s, TPOT and TTFT of each replay."""
    pairs = zip(replays, constants, strict=True)
    return np.array([replay.simulated(each) - replay.measured for replay, each in pairs])


def edges_of(replays: Sequence[ServingReplay], errors: Sequence[Floats]) -> Edges:
    """Where tokens/s was predicted a tenth too high, the steps were a tenth slower.

    An engine with no results for a kind of model gets the edges of all the engines together.
    """
    kinds = np.array([kind_of(replay.machine.config) for replay in replays])
    engines = np.array([replay.kernels for replay in replays])

    def edges(kind: ModelKind, kernels: Kernels) -> tuple[float, float]:
        own = (kinds == kind) & (engines == kernels)
        pooled = np.array(errors)[:, own if own.any() else kinds == kind, 0]
        fast, slow = np.exp(np.quantile(pooled, _EDGE_QUANTILES)).round(3).tolist()
        return min(fast, round(1 / _LEAST_EDGE, 3)), max(slow, _LEAST_EDGE)

    return {kind: {each: edges(kind, each) for each in ALL_KERNELS} for kind in get_args(ModelKind)}


def left_out_edges(
    replays: Sequence[ServingReplay], way: str, errors: Sequence[Floats]
) -> list[Edges]:
    """For each replay, those found without any error of its GPU, lengths or layout."""
    keys = np.array([LEFT_OUT[way](replay) for replay in replays])

    def without(key: str) -> Edges:
        kept = np.flatnonzero(keys != key).tolist()
        return edges_of([replays[index] for index in kept], [each[kept] for each in errors])

    found = {key: without(key) for key in set(keys)}
    return [found[key] for key in keys]
