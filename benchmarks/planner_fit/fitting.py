"""Fit the GPU constants to published results.

Simulated figures are slow to find and move in jumps. So the solver takes its slopes from
arithmetic, which is smooth, and each round of simulation corrects that arithmetic at its answer.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from scipy.optimize import minimize

from benchmarks.planner_fit.replay import Replay
from harness.plan.costs.fitted import Constants, Fit
from harness.plan.costs.steady import Floats
from splitserve.config.engines import ALL_KERNELS, Kernels

_NAMES = Constants.__struct_fields__
# How far each constant's logarithm may plausibly lie from its default: for all engines, and then
# further for one. None belongs to a GPU, since such factors made a left-out GPU's errors worse.
_SPREADS = {
    "arithmetic": (0.2, 0.08),
    "fp4": (0.15, 0.0),
    "expert_arithmetic": (0.3, 0.0),
    "all_reduce": (0.3, 0.0),
    "prefill_attention": (0.3, 0.0),
    "decode_attention": (0.2, 0.1),
    "sparse_attention": (0.3, 0.0),
    "kernel_us": (0.7, 0.3),
    "eager_us": (1.0, 0.5),
    "launch_us": (0.7, 0.5),
    "network_us": (1.0, 0.0),
    "hop_us": (1.0, 0.0),
    "request_ms": (0.7, 0.0),
    "tokenize_us": (0.7, 0.0),
    "draft_ms": (1.0, 0.7),
    "draft_odds": (0.5, 0.0),
}
# An unknown is a constant, the engine whose own it is (None: every engine's), and its spread.
_UNKNOWNS: list[tuple[str, Kernels | None, float]] = [
    (name, owner, spread)
    for name in _NAMES
    for owners, spread in zip(([None], ALL_KERNELS), _SPREADS[name], strict=True)
    for owner in owners
    if spread
]
_ROUNDS = 4
_SLOPE_STEP = 0.1
# The noise is large because rows of one curve share their errors, and so say less than their
# number suggests. A run that is unexplained had settings that the table does not give.
# Errors are logarithms of ratios: squared up to the outlier's size, then in proportion, and beyond
# the unexplained size counting less and less.
_NOISE, _OUTLIER, _UNEXPLAINED = 0.6, 0.04, 0.5
_LONGEST_MOVE = 1.5  # in spreads: the slopes hold only so far
_MOVE_SHARES = (1.0, 0.5, 0.25)
_SETTLED = 0.3  # in spreads: a move this small needs no new arithmetic


def fit_of(unknowns: Floats) -> Fit:
    factors: dict[str | None, dict[str, float]] = {}
    for (name, owner, spread), value in zip(_UNKNOWNS, unknowns, strict=True):
        factors.setdefault(owner, {})[name] = round(float(np.exp(spread * value)), 3)
    usual = structs.asdict(Constants())
    return Fit(
        common=Constants(**{name: round(usual[name] * factors[None][name], 3) for name in _NAMES}),
        engines={kernels: factors[kernels] for kernels in ALL_KERNELS},
    )


def _unknowns_of(fit: Fit) -> Floats:
    def factor(name: str, owner: Kernels | None) -> float:
        if owner:
            return fit.engines.get(owner, {}).get(name, 1.0)
        return float(getattr(fit.common, name) / getattr(Constants(), name))

    return np.array([np.log(factor(name, owner)) / spread for name, owner, spread in _UNKNOWNS])


class Fitter:
    """Fits all the replays, and then any part of them."""

    def __init__(self, replays: Sequence[Replay], start: Fit | None = None) -> None:
        """A `start` near the answer saves rounds. The answer is still drawn to the defaults."""
        self.replays = replays
        self._weights = np.array([replay.weights for replay in replays])
        solved = _unknowns_of(start or Fit())
        for _ in range(_ROUNDS):
            self._unknowns = solved
            self._linearize()
            solved = self._solve(np.ones(len(replays), bool))
            if np.abs(solved - self._unknowns).max() < _SETTLED:
                break
        self.fit = fit_of(solved)

    def without(self, left_out: NDArray[np.bool_]) -> Fit:
        """An engine that is left with no results has only what the others share."""
        return fit_of(self._solve(~left_out))

    def _linearize(self) -> None:
        fit, offsets, errors, slopes = fit_of(self._unknowns), [], [], []
        for replay in self.replays:
            constants = replay.constants_in(fit)
            simulated, estimated = replay.simulated(constants), replay.estimated(constants)
            offsets.append(simulated - estimated - replay.measured)
            errors.append(simulated - replay.measured)
            slopes.append(_slopes(replay, constants, estimated))
        self._offsets, self._errors, self._slopes = map(np.array, (offsets, errors, slopes))

    def _solve(self, kept: NDArray[np.bool_]) -> Floats:
        """A move must really lower the cost, or the fit swings where the host's launches bind."""
        unknowns, errors, weights = self._unknowns, self._errors[kept], self._weights[kept]
        replays = [replay for replay, is_kept in zip(self.replays, kept, strict=True) if is_kept]
        for _ in range(_ROUNDS):
            best = _best_move(self._slopes[kept], errors, weights, unknowns)
            for share in _MOVE_SHARES:
                moved = unknowns + share * best
                fit = fit_of(moved)
                estimated = [replay.estimated(replay.constants_in(fit)) for replay in replays]
                after = self._offsets[kept] + estimated
                if _cost(after, weights, moved) < _cost(errors, weights, unknowns):
                    break
            else:
                break
            unknowns, errors = moved, after
            if share * np.abs(best).max() < _SETTLED:
                break
        return unknowns


def _cost(errors: Floats, weights: Floats, unknowns: Floats) -> float:
    """Every unknown is drawn towards zero."""
    losses = _UNEXPLAINED * np.arctan(np.hypot(_OUTLIER, errors) / _UNEXPLAINED)
    return float((weights * losses).sum() / _NOISE + unknowns @ unknowns / 2)


def _best_move(slopes: Floats, errors: Floats, weights: Floats, unknowns: Floats) -> Floats:
    """By the linear model."""

    def cost_and_slope(move: Floats) -> tuple[float, Floats]:
        moved, position = errors + slopes @ move, unknowns + move
        sizes = np.hypot(_OUTLIER, moved)
        pulls = weights * moved / sizes / (1 + np.square(sizes / _UNEXPLAINED))
        return _cost(moved, weights, position), np.tensordot(pulls, slopes) / _NOISE + position

    bounds = [(-_LONGEST_MOVE, _LONGEST_MOVE)] * len(unknowns)
    return np.asarray(minimize(cost_and_slope, 0 * unknowns, jac=True, bounds=bounds).x)


def _slopes(replay: Replay, constants: Constants, estimated: Floats) -> Floats:
    """Of each figure, by each unknown."""
    by_name = {}
    for name in _NAMES:
        moved = structs.replace(constants, **{name: getattr(constants, name) * np.exp(_SLOPE_STEP)})
        by_name[name] = (replay.estimated(moved) - estimated) / _SLOPE_STEP
    owners = (None, replay.kernels)
    return np.transpose([by_name[name] * by * (owner in owners) for name, owner, by in _UNKNOWNS])
