"""The cheapest fleet for a rate: a layout, and enough replicas of it."""

from dataclasses import dataclass, replace

import numpy as np

from harness.plan.costs.steady import Floats
from harness.plan.loads.run import TUNING
from harness.plan.pools import with_costs
from harness.plan.search.best_first import ONE_MACHINE, Found, Search
from harness.plan.search.candidates import Candidates, Ints
from harness.plan.search.estimates import PoolEstimates
from harness.plan.search.trials import Trials
from splitserve.config.layout import Layout, Pool

MOST_REPLICAS = 1024
_HOPE = 1.01  # a short run finds a rate only this closely
_MOST_TUNED = 120
_MOST_POOL_QPS = 1000  # a faster pool of several machines gains little, and is slow to simulate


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
        needed = np.ceil(np.round(self.qps / np.maximum(qps, 1e-9), 9)) + spare
        step = np.lcm.reduce(self.bought_together // np.gcd(devices, self.bought_together), axis=1)
        return np.asarray(np.ceil(needed / step) * step)

    def tuned_qps(self, trials: Trials, layout: Layout) -> float:
        run = trials.tune(layout)
        slowed = with_costs(run.groups, trials.question.edges[1].apply)
        qps = _HOPE * trials.load.served_qps(trials.load.most(slowed, TUNING, run))
        return min(qps, trials.load.sustained_qps(slowed, run))

    def finished_qps(self, trials: Trials, layout: Layout) -> float:
        """A run can end before its queue has grown, but a fleet must keep up for good."""
        run = trials.finish(layout)
        slowed = with_costs(run.groups, trials.question.edges[1].apply)
        return min(trials.ranges[layout].low_qps, trials.load.sustained_qps(slowed, run))


def replica_layouts(
    trials: Trials, estimates: PoolEstimates, objective: LeastCost, most_devices: int
) -> Candidates:
    """Those that have a pool on each of the question's machines."""
    question = trials.question

    def can_run(layout: Layout) -> bool:
        is_on_all = {*map(question.machine, layout.pools)} == {*question.machines}
        return is_on_all and question.can_run(layout)

    def is_modest(pool: Pool) -> bool:
        is_small = pool.count == 1 or pool.num_devices <= ONE_MACHINE
        return is_small or estimates.own_qps(pool) <= _MOST_POOL_QPS

    limits = [int(min(most, most_devices)) for most in objective.most_devices]
    every = Candidates.within(
        replace(question, can_run=can_run), trials.chooser.fitting_shapes, limits, is_modest
    )
    devices, together = every.devices, objective.bought_together
    # No replica that would fit in a machine is to lie across two.
    packs = (devices % together == 0) | (together % devices == 0)
    return every.where((devices.sum(axis=1) <= most_devices) & packs.all(axis=1))


def cheapest(
    trials: Trials,
    estimates: PoolEstimates,
    candidates: Candidates,
    objective: LeastCost,
    below: float,
) -> tuple[Found | None, Found | None]:
    """The cheapest aggregated fleet, and the cheapest of all. A split must cost less to win."""
    unsplit, split = (
        Search(trials, estimates, candidates.where(mask), objective, _MOST_TUNED)
        for mask in (candidates.kinds == 0, candidates.kinds > 0)
    )
    aggregated = unsplit.best(below)
    return aggregated, split.best(aggregated.cost if aggregated else below) or aggregated
