"""Fit the GPU constants to published results.

A simulated best rate is slow to find and moves in jumps. So the solver works on the steady-state
arithmetic, which is smooth, and each round of simulation corrects that arithmetic at its answer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from msgspec import structs

from harness.plan.costs.fitted import USUAL_CONSTANTS, Constants
from harness.plan.costs.gpus import GPUS, Family
from harness.plan.costs.steady import Floats, average_step_ms, steady_state
from harness.plan.fit.published import Replay
from harness.plan.fit.robust_least_squares import least_error
from harness.plan.parallel import in_parallel
from splitserve.config.deployment import WorkerGroup

FAMILIES: tuple[Family, ...] = get_args(Family)

_ROUNDS = 3
# How far, in the order of `Constants`, all GPUs may plausibly be from the usual constants; and how
# far one family may be from the rest. The host's software is the same for all.
_COMMON_SPREAD = np.array([0.15, 10.0, 60.0, 0.6])
_FAMILY_SPREAD = np.array([0.08, 6.0, 20.0, 0.0])
_LEAST = np.array([0.1, -np.inf, 0.0, 0.0])
_TPOT_WEIGHT = 0.5  # submitters' own TPOTs at one load differ by a fifth
_TPOT_BOUND_SHARE = 0.93  # nearer its bound than this, TPOT is what limits the rate


@dataclass(frozen=True)
class Anchor:
    """How one published run's simulation differs from the steady-state arithmetic."""

    replay: Replay
    tokens_a_request: float | None = None  # None for a split, whose rate was not at its limit
    tpot_a_step: float = 1.0
    most_step_ms: float = math.inf

    def errors(self, constants: Constants) -> tuple[float, float]:
        """Of tokens/s and of TPOT, as logarithms."""
        row, group = self.replay.row, self.replay.groups(constants)[-1]
        rate_error = tpot_error = 0.0
        if self.tokens_a_request:
            qps = steady_state(group, self.replay.runs.shape, self.most_step_ms).qps
            rate_error = math.log(max(self.tokens_a_request * qps / row.best.tokens_per_s, 0.01))
        if row.qps and row.tpot_mean_ms:
            step_ms = _step_ms(self.replay, group, row.qps, row.tpot_mean_ms)
            tpot_error = math.log(step_ms * self.tpot_a_step / row.tpot_mean_ms)
        return rate_error, _TPOT_WEIGHT * tpot_error


def family_of(replay: Replay) -> Family:
    return GPUS[replay.row.best.device].family


def fit(replays: Sequence[Replay]) -> dict[Family, Constants]:
    constants = dict.fromkeys(FAMILIES, USUAL_CONSTANTS)
    for _ in range(_ROUNDS):
        constants = solve(anchors_at(replays, constants))
    return constants


def anchors_at(replays: Sequence[Replay], constants: dict[Family, Constants]) -> list[Anchor]:
    return in_parallel(lambda replay: _anchor(replay, constants[family_of(replay)]), replays)


def solve(anchors: Sequence[Anchor]) -> dict[Family, Constants]:
    """A family with no results is left at what the others have in common."""
    own = np.flatnonzero(_FAMILY_SPREAD)

    def constants_of(unknowns: Floats) -> dict[Family, Constants]:
        common, *apart = np.split(
            unknowns, len(_COMMON_SPREAD) + len(own) * np.arange(len(FAMILIES))
        )
        found = {}
        for family, deviations in zip(FAMILIES, apart, strict=True):
            values = np.array(structs.astuple(USUAL_CONSTANTS)) + common * _COMMON_SPREAD
            values[own] += deviations * _FAMILY_SPREAD[own]
            named = zip(
                Constants.__struct_fields__, np.maximum(values, _LEAST).tolist(), strict=True
            )
            found[family] = Constants(**dict(named))
        return found

    def errors(unknowns: Floats) -> Floats:
        constants = constants_of(unknowns)
        return np.ravel([anchor.errors(constants[family_of(anchor.replay)]) for anchor in anchors])

    best = constants_of(least_error(errors, len(_COMMON_SPREAD) + len(own) * len(FAMILIES)))
    return {
        family: Constants(**{k: round(v, 3) for k, v in structs.asdict(constants).items()})
        for family, constants in best.items()
    }


def _anchor(replay: Replay, constants: Constants) -> Anchor:
    if replay.row.layout.prefill:
        return Anchor(replay)
    point, group = replay.at_best_rate(constants), replay.groups(constants)[-1]
    tpot_a_step, most_step_ms = 1.0, math.inf
    if point.tpot_mean_ms and point.tpot_p99_ms:
        step_ms = _step_ms(replay, group, point.qps, point.tpot_mean_ms)
        tpot_a_step = point.tpot_mean_ms / step_ms
        if point.tpot_p99_ms > _TPOT_BOUND_SHARE * replay.runs.bounds.tpot_ms:
            most_step_ms = step_ms
    steady = steady_state(group, replay.runs.shape, most_step_ms)
    return Anchor(replay, point.tokens_per_s / steady.qps, tpot_a_step, most_step_ms)


def _step_ms(replay: Replay, group: WorkerGroup, qps: float, tpot_ms: float) -> float:
    """The time of the average step that this rate and TPOT imply."""
    assert group.costs is not None
    requests = np.array(qps / group.pool.count * tpot_ms / 1000)
    prefills = requests * (replay.row.layout.prefill is None)
    return float(average_step_ms(group.costs, replay.runs.shape, prefills, requests))
