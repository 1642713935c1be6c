"""Least squares that an outlier cannot drag far, and that stays near zero without evidence.

Errors are logarithms of ratios. Unknowns are in units of how far each may plausibly lie from zero.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness.plan.costs.steady import Floats

_LONGEST_MOVE = 1.5  # a model is linear only so far
_MOST_MOVES, _SHORTEST_MOVE = 25, 0.002


class Loss(NamedTuple):
    noise: float  # a large error of this size weighs as much as an unknown of 1
    outlier: float  # an error beyond this counts in proportion, no longer squared
    unexplained: float = math.inf  # an error beyond this counts less and less


def robust_move(
    slopes: Floats, errors: Floats, weights: Floats, unknowns: Floats, loss: Loss
) -> Floats:
    """Reweighted least squares on the linear model, with every unknown drawn towards zero."""
    slopes, errors = slopes.reshape(-1, len(unknowns)), errors.ravel()
    move: Floats = np.zeros_like(unknowns)
    for _ in range(15):
        left = errors + slopes @ move
        sizes = np.hypot(loss.outlier, left) * (1 + (left / loss.unexplained) ** 2)
        weighted = slopes.T * (weights.ravel() / (sizes * loss.noise))
        pull = weighted @ errors + unknowns
        move = -np.linalg.solve(weighted @ slopes + np.eye(len(unknowns)), pull).astype(np.float64)
    return move * (_LONGEST_MOVE / max(np.abs(move).max(), _LONGEST_MOVE))


def least_error(errors_at: Callable[[Floats], Floats], steps: Floats, loss: Loss) -> Floats:
    """For errors that jitter. Each unknown's step, which gives its slopes, must see past that."""

    def cost(unknowns: Floats, errors: Floats) -> float:
        return float(np.hypot(loss.outlier, errors).sum() / loss.noise + unknowns @ unknowns / 2)

    def move_from(unknowns: Floats, errors: Floats) -> Floats:
        moved = np.array([errors_at(unknowns + step) for step in np.diag(steps)])
        return robust_move((moved - errors).T / steps, errors, np.ones_like(errors), unknowns, loss)

    unknowns = np.zeros_like(steps)
    errors = errors_at(unknowns)
    move = move_from(unknowns, errors)
    for _ in range(_MOST_MOVES):
        if np.abs(move).max() < _SHORTEST_MOVE:
            break
        if cost(unknowns + move, tried := errors_at(unknowns + move)) < cost(unknowns, errors):
            unknowns, errors = unknowns + move, tried
            move = move_from(unknowns, errors)
        else:
            move /= 4
    return unknowns
