"""What each pool could serve if the other pool never held it up. A layout serves the lesser.

Arithmetic ignores bursts, and errs high by a different amount for each kind of worker. So a pool
that looks useful is also simulated, beside a partner that takes no time. That corrects every
layout that has such a pool, and there are far fewer pools than layouts.
"""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from harness.plan.costs.calibration import Correction
from harness.plan.costs.steady import LOCAL_SHARES, Floats
from harness.plan.costs.token_budget import without_transfer
from harness.plan.loads.run import Effort, Run
from harness.plan.pools import Groups, costs_of, generating, with_costs
from harness.plan.search.trials import Trials
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.worker_shape import WorkerShape

# The shares of the prompts that generating workers may compute: a split has the first, an
# aggregated layout the last, and a hybrid the best of the others.
SHARES = np.append(LOCAL_SHARES, 1.0)
# The workers of a pool that is tuned, and the most that are simulated, since more absorb bursts
# little better. Workers of over four devices are fewer in proportion.
_TUNED, _MOST_SIMULATED, _USUAL_DEVICES = 4, 16, 4
_EFFORT = Effort(0.02, is_short=True)
_HOPE = 1.04  # for that precision, and as much again for a layout's own tuning
_SUSTAINED_HOPE = 1.01  # over what it could keep up for good, which only other settings raise
_CHEAP_WORK = 150_000
_NO_TIME = Correction.of(1e-3)


class Sample(NamedTuple):
    """A pool that is simulated for all pools of its workers that are over half its size."""

    role: Role
    num_workers: int
    worker: WorkerShape


class Memo(NamedTuple):
    worker_qps: dict[Sample, Floats]
    tuned: dict[Sample, Run]
    reached: dict[Sample, float]


class PoolEstimates:
    """With step costs at `edge`. Questions that differ only in their machines can share `memo`."""

    def __init__(self, trials: Trials, edge: Correction, memo: Memo | None = None) -> None:
        self._trials, self._question, self.edge = trials, trials.question, edge
        self._memo = memo or Memo({}, {}, {})

    def steady_qps(self, pool: Pool) -> Floats:
        """At each of `SHARES`, by arithmetic and with first-guess settings."""
        # Only the hits of its caches make a worker's rate depend on the size of its pool.
        count = pool.count if self._trials.load.hits_depend_on_size else 1
        sample = self.sample_of(pool, pool.role)._replace(num_workers=count)
        if sample not in self._memo.worker_qps:
            [group] = with_costs((self._group(self._question.pool(*sample)),), self.edge.apply)
            shares = SHARES[: 1 if pool.role is Role.DECODE else None]
            qps = self._trials.load.estimate_pool_qps(group, shares) / count
            self._memo.worker_qps[sample] = np.pad(qps, (0, len(SHARES) - len(shares)))
        return pool.count * self._memo.worker_qps[sample]

    def own_qps(self, pool: Pool) -> float:
        """In a split, or for aggregated workers by themselves."""
        return float(self.steady_qps(pool)[-1 if pool.role is Role.AGGREGATED else 0])

    def sample_of(self, pool: Pool, role: Role) -> Sample:
        worker = pool.shape(self._question.machine(pool).device)
        if not self._trials.load.tunes_finely:  # nor do pools of other sizes tell apart
            return Sample(role, _scaled(_TUNED, worker), worker)
        count = 1 << (pool.count - 1).bit_length()
        return Sample(role, min(count, _scaled(_MOST_SIMULATED, worker)), worker)

    def reached_share(self, sample: Sample) -> float:
        """What such a pool may be hoped to reach of its steady rate, once it is tuned."""
        if sample not in self._memo.reached:
            load, pool = self._trials.load, self._question.pool(*sample)
            self._trials.progress.stage = f"simulating {pool} by itself"
            tuned = self._tuned(sample._replace(num_workers=_scaled(_TUNED, sample.worker)))
            groups = with_costs(_with_count(tuned.groups, pool.count), self.edge.apply)
            steady_qps = self.own_qps(pool)
            # A short run flatters long answers by a tenth, so it is a full one if that is cheap.
            is_short = (
                tuned.full_work * pool.count / generating(tuned.groups).pool.count > _CHEAP_WORK
            )
            run = tuned
            if load.tunes_finely or groups != tuned.groups:
                run = load.most(groups, _EFFORT._replace(is_short=is_short), tuned)
            qps = _HOPE * load.served_qps(run)
            qps = min(qps, _SUSTAINED_HOPE * load.sustained_qps(groups, run))
            self._memo.reached[sample] = qps / steady_qps if steady_qps else 1.0
        return self._memo.reached[sample]

    def _tuned(self, sample: Sample) -> Run:
        """The partner has as many workers, so that their memory is no limit either."""
        if sample not in self._memo.tuned:
            pool, groups = self._question.pool(*sample), []
            for each in _smallest_with(pool).pools:
                group = self._group(each)
                costs = costs_of(group) if each is pool else _NO_TIME.apply(costs_of(group))
                groups.append(structs.replace(group, costs=without_transfer(costs)))
            run = self._trials.load.most(_with_count(tuple(groups), pool.count), _EFFORT)
            if self._trials.load.tunes_finely:
                run = self._trials.tuner.tuned(run, pool.role, _EFFORT)
            self._memo.tuned[sample] = run
        return self._memo.tuned[sample]

    def _group(self, pool: Pool) -> WorkerGroup:
        return self._trials.chooser.group(_smallest_with(pool), pool)


def _scaled(num_workers: int, worker: WorkerShape) -> int:
    return max(num_workers * _USUAL_DEVICES // max(worker.num_devices, _USUAL_DEVICES), 1)


def _with_count(groups: Groups, count: int) -> Groups:
    return tuple(structs.replace(g, pool=structs.replace(g.pool, count=count)) for g in groups)


def _smallest_with(pool: Pool) -> Layout:
    if pool.role is Role.PREFILL:
        return Layout(pool, structs.replace(pool, role=Role.DECODE, count=1))
    partner = structs.replace(pool, role=Role.PREFILL, count=1)
    return Layout(partner if pool.role is Role.DECODE else None, pool)
