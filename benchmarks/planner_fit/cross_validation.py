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
    "family": lambda replay: replay.family,
}
# A plan's range is the middle 90% of the left-out errors. It holds fewer on a GPU or a family that
# had no say in it, since the results of each err together.
_EDGE_QUANTILES = (0.05, 0.95)
_LEAST_EDGE = 1.05  # the same run on another day can differ by this much


class Published:
    """The results in a folder that has `mlperf_results.csv`, `serving/` and `serving-2/`."""

    def __init__(self, folder: Path) -> None:
        self.mlperf_rows = read_rows(folder / "mlperf_results.csv")
        self.mlperf: list[MlperfReplay] = mlperf_replays(self.mlperf_rows)
        self.older = serving_replays(folder / "serving" / "measured.csv")
        self.serving = self.older + serving_replays(folder / "serving-2" / "measured.csv")

    @property
    def replays(self) -> list[Replay]:
        return [*self.serving, *self.mlperf]


def left_out_constants(fitter: Fitter, way: str) -> list[Constants]:
    """For each replay, those fitted without any result of its GPU, or of its family."""
    keys = np.array([LEFT_OUT[way](replay) for replay in fitter.replays])
    fits = {key: fitter.without(keys == key) for key in set(keys)}
    return [each.constants_in(fits[key]) for each, key in zip(fitter.replays, keys, strict=True)]


def errors_of(replays: Sequence[ServingReplay], constants: Sequence[Constants]) -> Floats:
    """Logarithms of predicted over measured: tokens/s, TPOT and TTFT of each replay."""
    pairs = zip(replays, constants, strict=True)
    return np.array([replay.simulated(each) - replay.measured for replay, each in pairs])


def edges_of(replays: Sequence[ServingReplay], errors: Sequence[Floats]) -> Edges:
    """Where tokens/s was predicted a tenth too high, the steps were a tenth slower.

    An engine has edges of its own only for dense models. There the engines ran the same model,
    while with experts their errors differ mostly because they ran different ones.
    """
    kinds = np.array([kind_of(replay.machine.config) for replay in replays])
    engines = np.array([replay.kernels for replay in replays])

    def edges(kind: ModelKind, kernels: Kernels) -> tuple[float, float]:
        own = (kinds == kind) & (engines == kernels) & (kind == "dense")
        nearest = next(each for each in (own, kinds == kind, kinds != "") if each.any())
        pooled = np.array(errors)[:, nearest, 0]
        fast, slow = np.exp(np.quantile(pooled, _EDGE_QUANTILES)).round(3).tolist()
        return min(fast, round(1 / _LEAST_EDGE, 3)), max(slow, _LEAST_EDGE)

    return {kind: {each: edges(kind, each) for each in ALL_KERNELS} for kind in get_args(ModelKind)}


def left_out_edges(
    replays: Sequence[ServingReplay], way: str, errors: Sequence[Floats]
) -> list[Edges]:
    """For each replay, those found without any error of its GPU, or of its family."""
    keys = np.array([LEFT_OUT[way](replay) for replay in replays])

    def without(key: str) -> Edges:
        kept = np.flatnonzero(keys != key).tolist()
        return edges_of([replays[index] for index in kept], [each[kept] for each in errors])

    found = {key: without(key) for key in set(keys)}
    return [found[key] for key in keys]
