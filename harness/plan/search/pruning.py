"""Choose by arithmetic the layouts that are worth a simulation."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import Floats, Shape, average_step_ms, steady_state, tokens_a_step
from harness.plan.search.candidates import KINDS, family_of, kind_of
from harness.plan.search.runs import Groups
from harness.plan.search.token_budget import idle_prefill_ms, without_transfer
from splitserve.config.deployment import Bounds, WorkerGroup
from splitserve.config.layout import Layout, Role

Counts = NDArray[np.int64]

_LOCAL_SHARES = np.linspace(0, 0.95, 20)  # of the prompts, that a hybrid's workers keep
_FEWEST = 2  # of each kind


class Estimator:
    """Steady-state rates with first-guess settings. Each kind of worker is worked out once."""

    def __init__(self, reuse: Reuse, bounds: Bounds | None) -> None:
        self._reuse, self._bounds = reuse, bounds
        self._worker_qps: dict[tuple[object, ...], Floats] = {}

    def qps(self, groups: Groups) -> float:
        """As `steady_qps`, but 0 where a long prompt is late even on an idle worker."""
        counts = (np.array([group.pool.count]) for group in (groups[0], groups[-1]))
        return float(self.qps_by_count(groups, self._reuse.shape(groups), *counts)[0])

    def qps_by_count(
        self, groups: Groups, shape: Shape, prefill_counts: Counts, counts: Counts
    ) -> Floats:
        """With other numbers of the same workers."""
        if self._bounds and self.idle_ttft_ms(groups) > self._bounds.ttft_ms:
            return np.zeros(len(counts))
        rates = np.outer(counts, self._rates(groups[-1], shape, is_behind_prefill=len(groups) > 1))
        if len(groups) > 1:
            remote_qps = prefill_counts * self._rates(groups[0], shape, is_behind_prefill=False)
            rates = np.minimum(
                rates, np.outer(remote_qps, 1 / (1 - _LOCAL_SHARES[: rates.shape[1]]))
            )
        return np.asarray(rates.max(axis=1))

    def closed_loop_qps(self, groups: Groups, concurrency: int) -> float:
        """Each client's cycle is one prefill, then the steps of an evenly shared batch."""
        shape, last = self._reuse.shape(groups), groups[-1]
        assert last.costs is not None
        gain = tokens_a_step(last.engine.num_drafts, last.engine.acceptance)
        batch = min(max(concurrency / last.pool.count, 1), last.engine.max_batch_size)
        generations = np.array(batch * gain / max(shape.decodes, 1))
        prefills = generations * (len(groups) == 1)
        step_ms = float(average_step_ms(last.costs, shape, prefills, generations, gain))
        cycle_ms = self.idle_ttft_ms(groups) + shape.decodes * step_ms / gain
        return min(1000 * concurrency / cycle_ms, self.qps(groups))

    def idle_ttft_ms(self, groups: Groups) -> float:
        """With caches that never evict, since this may rule a layout out."""
        return min(
            idle_prefill_ms(
                group.costs,
                self._reuse.shape(groups, np.inf).long_prompt,
                group.engine.max_num_tokens // group.pool.attention_dp,
            )
            for group in groups
            if group.costs and group.pool.role is not Role.DECODE
        )

    def _rates(self, group: WorkerGroup, shape: Shape, is_behind_prefill: bool) -> Floats:
        """One worker's rate; for a hybrid's, at each share of prompts that it may keep."""
        assert group.costs is not None
        role = group.pool.role
        key = (role, group.pool.suffix, is_behind_prefill, without_transfer(group.costs), shape)
        if key not in self._worker_qps:
            is_bound = self._bounds and role is not Role.PREFILL and shape.decodes
            tpot_ms = self._bounds.tpot_ms if self._bounds and is_bound else np.inf
            is_hybrid = is_behind_prefill and role is Role.AGGREGATED
            self._worker_qps[key] = np.array(
                [
                    steady_state(group, shape, tpot_ms, float(share)).qps
                    for share in (_LOCAL_SHARES if is_hybrid else (1.0,))
                ]
            )
        return self._worker_qps[key]


def most_promising(
    layouts: Sequence[Layout],
    estimate: Callable[[Layout], float],
    work: Callable[[Layout], float],
    most_work: float,
    most_layouts: int,
) -> list[Layout]:
    """The best estimates of each kind, as far as its `most_work` and `most_layouts` go.

    The best of each family comes before any family's second, because arithmetic ranks numbers of
    workers better than it ranks their shapes, and the search tries the neighbours anyway.
    """
    # Where the bounds rule everything out, the most sliced workers come nearest.
    ranked = sorted(layouts, key=lambda each: (-estimate(each), -each.decode.tp, -each.pools[0].tp))
    seen: Counter[object] = Counter()
    place_in_family = {}
    for layout in ranked:
        place_in_family[layout] = seen[family := family_of(layout)]
        seen[family] += 1
    ranked.sort(key=place_in_family.__getitem__)
    chosen = []
    for kind in KINDS:
        spent = 0.0
        for place, layout in enumerate(each for each in ranked if kind_of(each) == kind):
            spent += work(layout)
            if place >= _FEWEST and (spent > most_work or place >= most_layouts):
                break
            chosen.append(layout)
    return chosen
