"""What a search makes least: each turns layouts' devices and rates into costs."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from harness.plan.costs.steady import Floats
from harness.plan.loads.run import TUNING
from harness.plan.pools import with_costs
from harness.plan.search.candidates import Ints
from harness.plan.search.trials import Trials
from splitserve.config.layout import Layout

MOST_REPLICAS = 1024
_HOPE = 1.01


class Objective(Protocol):
    def costs(self, devices: Ints, qps: Floats) -> Floats:
        """One for each row of `Candidates.devices`. A higher rate never costs more."""

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        """From short runs."""

    def finished_qps(self, trials: Trials, layout: Layout) -> float:
        """The rate by which a layout is finally judged."""


class MostLoad:
    """On given devices."""

    def costs(self, devices: Ints, qps: Floats) -> Floats:
        return -qps

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        run = trials.tune(layout)
        return run.qps * trials.load.counts(run)

    finished_qps = tuned_qps  # a plan runs its leaders at full length once it has them all


@dataclass(frozen=True)
class LeastCost:
    """The price of enough replicas for a rate, at the low end of the range.

    Each tuple has an entry for each of the question's machines.
    """

    qps: float
    prices: tuple[float, ...]
    most_devices: tuple[float, ...]
    bought_together: tuple[int, ...]  # devices; a fleet has a multiple of this
    spare: int  # replicas that there must be room for, but whose price chooses nothing

    def costs(self, devices: Ints, qps: Floats) -> Floats:
        bought = self.replicas(devices, qps, self.spare)
        is_possible = (bought[:, None] * devices <= self.most_devices).all(axis=1)
        is_possible &= bought <= MOST_REPLICAS
        prices = np.round(self.replicas(devices, qps, 0) * (devices @ self.prices), 6)
        return np.where(is_possible, prices, np.inf)

    def replicas(self, devices: Ints, qps: Floats, spare: int) -> Floats:
        needed = np.ceil(self.qps / np.maximum(qps, 1e-9)) + spare
        step = np.lcm.reduce(self.bought_together // np.gcd(devices, self.bought_together), axis=1)
        return np.asarray(np.ceil(needed / step) * step)

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        run = trials.tune(layout)
        slowed = with_costs(run.groups, trials.question.edges[1].apply)
        return _HOPE * trials.load.most(slowed, TUNING, run).served_qps

    def finished_qps(self, trials: Trials, layout: Layout) -> float:
        """A run can end before its queue has grown, but a fleet must keep up for good."""
        run = trials.finish(layout)
        slowed = with_costs(run.groups, trials.question.edges[1].apply)
        return min(trials.ranges[layout].low_qps, trials.load.sustained_qps(slowed, run))
