"""Least squares that an outlier cannot drag far, and that stays near zero without evidence."""

from collections.abc import Callable

import numpy as np

from harness.plan.costs.steady import Floats

_NOISE = 0.03  # the relative error that weighs as much as an unknown of 1
_OUTLIER = 0.08  # an error beyond this counts in proportion, no longer squared


def least_error(errors: Callable[[Floats], Floats], steps: Floats) -> Floats:
    """`errors` are logarithms of ratios. Each unknown's step must see past their jitter."""
    from scipy.optimize import least_squares

    def residuals(unknowns: Floats) -> Floats:
        scaled = errors(unknowns) / _OUTLIER
        softened = np.sign(scaled) * np.sqrt(2 * (np.hypot(1, scaled) - 1))
        return np.concatenate([softened * _OUTLIER / _NOISE, unknowns])

    def slopes(unknowns: Floats) -> Floats:
        here = residuals(unknowns)
        moved = [residuals(unknowns + move) for move in np.diag(steps)]
        return np.asarray((np.array(moved) - here).T / steps)

    return np.asarray(least_squares(residuals, np.zeros_like(steps), slopes, max_nfev=25).x)
