"""The rate that so many workers serve within the bounds, and the cheapest counts for a rate.

Arithmetic gives an upper limit, which follows the lengths smoothly. The simulator then finds what
share of that limit the fleet reaches. It is asked once for fleets and lengths that are alike, so
that weeks of decisions can be previewed in seconds.
"""

import dataclasses
import heapq
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from harness.autoscale.sample import Mix, mix_of, stretched
from harness.autoscale.settings import Autoscaling, Counts
from harness.mlperf.rules import OFFICIAL_DURATION_S, RunRules
from harness.plan.costs.reuse import Reuse
from harness.plan.costs.steady import MeanRequest, Steady, steady_state
from harness.plan.loads.rate import Rate
from harness.plan.loads.run import Effort
from harness.plan.pools import Groups, generating, prefilling
from splitserve.config.deployment import WorkerGroup

# The ratios within which arithmetic takes lengths to be equal, and the simulator takes lengths,
# numbers of workers and the balance of the two pools to be alike.
_SAME_LENGTH, _LIKE_LENGTH, _LIKE_SIZE, _LIKE_BALANCE = 1.03, 1.7, 1.6, 1.15
_LEAST_BALANCE, _MOST_BALANCE = 0.3, 2.0
_MOST_SIMULATED = 20  # workers. A larger fleet absorbs bursts better, so its model errs low.
_EFFORT = Effort(0.025, is_short=True)
_LONG_RUN_FACTOR, _MOST_CUTS = 4, 12
_RULES = RunRules(min_duration_s=OFFICIAL_DURATION_S, min_queries=20_000, whole_passes=False)
# Where no load meets the bounds, more workers cannot help. The fleet then only has to keep up.
_HOPELESS_REACH = 0.5
_MOST_OVERSIZE = 4  # times the generating workers that arithmetic asks for
_COUNT_STEP = 1.03  # between the counts that are tried in a large pool


class _WorkerRates(NamedTuple):
    """Of one worker, by arithmetic."""

    prefill: float
    decode: float  # a generating worker that is handed every prompt
    alone: float  # and one that computes them all
    token_ms: float  # the TPOT of a full generating worker


class Capacity:
    def __init__(self, settings: Autoscaling) -> None:
        self.settings = settings
        self.workload = settings.sample.workload()
        self._own_mix = mix_of(self.workload)
        # With caches that never evict, so that arithmetic stays an upper limit.
        self._request = Reuse(self.workload, 0).request(settings.groups, math.inf)
        self._can_overflow = not settings.fewest.prefill
        self._reached: dict[tuple[int, ...], float] = {}
        self._confirmed: set[tuple[int, ...]] = set()
        self._rates = lru_cache(4096)(self._steady_rates)
        self.qps = lru_cache(4096)(self._qps)

    @staticmethod
    def rounded(mix: Mix) -> Mix:
        """The other methods answer quickly for lengths that they have seen."""
        return Mix(*(_SAME_LENGTH ** _bucket(length, _SAME_LENGTH) for length in mix))

    @property
    def cold_s(self) -> float:
        """What a new worker loses to misses: the time to fill its cache, by the share of hits."""
        request, engine = self._request, prefilling(self.settings.groups).engine
        rates = self._rates(self._own_mix)
        tokens_per_s = (rates.prefill or rates.alone) * request.prompt
        fill_s = engine.num_blocks * engine.block_size / tokens_per_s
        return fill_s * request.cached / request.whole_prompt

    def token_s(self, mix: Mix) -> float:
        return self._rates(mix).token_ms / 1000

    def request_device_s(self, mix: Mix) -> float:
        """The least device time that a request takes. It makes loads of any lengths comparable."""
        rates, sizes = self._rates(mix), self.settings.sizes
        split = (
            sizes.prefill / rates.prefill + sizes.generating / rates.decode
            if rates.prefill
            else math.inf
        )
        return min(split, sizes.generating / rates.alone) if self._can_overflow else split

    def steady_qps(self, counts: Counts, mix: Mix) -> float:
        """By arithmetic. Prompts that the prefill pool cannot take go to aggregated workers."""
        rates = self._rates(mix)
        prefilled, decoded = counts.prefill * rates.prefill, counts.generating * rates.decode
        if prefilled >= decoded or not self._can_overflow:
            return min(prefilled, decoded)
        return prefilled + (decoded - prefilled) * rates.alone / rates.decode

    def cheapest(
        self, qps: float, mix: Mix, present: Counts, most: Counts, start_price: float
    ) -> Counts:
        """A device that is not `present` costs `start_price` more, in devices.

        If no fleet within the limits serves the rate, it is the one that serves the most.
        """
        settings, sizes, rates = self.settings, self.settings.sizes, self._rates(mix)

        def cost(counts: Counts) -> float:
            prefill, last = counts
            prefill_cost = prefill + start_price * max(prefill - present.prefill, 0)
            last_cost = last + start_price * max(last - present.generating, 0)
            return prefill_cost * sizes.prefill + last_cost * sizes.generating

        queue, largest = [], []
        oversize = _MOST_OVERSIZE * math.ceil(qps / rates.alone + 1)
        for prefill in self._prefill_counts(qps, rates, present, most):
            free = settings.most_devices - prefill * sizes.prefill
            counts = Counts(prefill, self._fewest_generating(prefill, qps, rates))
            last = min(free // sizes.generating, most.generating, max(oversize, counts.generating))
            largest.append(Counts(prefill, last))
            if counts.generating <= last and (self._can_overflow or prefill * rates.prefill >= qps):
                queue.append((cost(counts), -self.steady_qps(counts, mix), counts, last))
        heapq.heapify(queue)
        while queue:
            *_, counts, last = heapq.heappop(queue)
            if self.qps(counts, mix) >= qps and self._confirmed_qps(counts, mix) >= qps:
                return counts
            if counts.generating < last:
                counts = Counts(counts.prefill, min(_next(counts.generating), last))
                heapq.heappush(queue, (cost(counts), -self.steady_qps(counts, mix), counts, last))
        return max(largest, key=lambda n: self.qps(n, mix) * settings.num_devices(n) / cost(n))

    def _qps(self, counts: Counts, mix: Mix) -> float:
        if not (steady := self.steady_qps(counts, mix)):
            return 0.0
        if (key := self._key(counts, mix)) not in self._reached:
            load, groups, limit = self._trial(counts, mix)
            like = next(reversed(self._reached.values()), 0.9)
            run = load.bisect(groups, _EFFORT, like * limit)
            self._reached[key] = _HOPELESS_REACH if run.is_idle else min(run.qps / limit, 1.0)
            if run.is_idle:
                self._confirmed.add(key)
        return steady * self._reached[key]

    def _confirmed_qps(self, counts: Counts, mix: Mix) -> float:
        """A short run can end before its queue has grown, so a fleet to be used gets a long one."""
        qps = self.qps(counts, mix)
        if (key := self._key(counts, mix)) in self._confirmed:
            return qps
        self._confirmed.add(key)
        load, groups, limit = self._trial(counts, mix)
        length = _LONG_RUN_FACTOR * load.short_length(groups, limit)
        for _ in range(_MOST_CUTS):
            if load.run(groups, self._reached[key] * limit, length=length, stops_early=True).valid:
                break
            self._reached[key] /= 1 + _EFFORT.precision
        self.qps.cache_clear()
        return self.qps(counts, mix)

    def _key(self, counts: Counts, mix: Mix) -> tuple[int, ...]:
        """Equal for fleets and lengths that are alike."""
        rates, size = self._rates(mix), min(sum(counts), _MOST_SIMULATED)
        key = (*(_bucket(length, _LIKE_LENGTH) for length in mix), _bucket(size, _LIKE_SIZE))
        if not counts.prefill:
            return key
        balance = counts.prefill * rates.prefill / (counts.generating * rates.decode)
        return (*key, _bucket(min(max(balance, _LEAST_BALANCE), _MOST_BALANCE), _LIKE_BALANCE))

    def _trial(self, counts: Counts, mix: Mix) -> tuple[Rate, Groups, float]:
        """The load, the fleet or a smaller model of it, and that one's rate by arithmetic."""
        settings, scale = self.settings, min(_MOST_SIMULATED / sum(counts), 1)
        counts = Counts(*(count and max(round(count * scale), 1) for count in counts))
        load = Rate(
            workload=stretched(self.workload, mix, settings.max_seq_len),
            bounds=settings.bounds,
            rules=_RULES,
            seed=0,
            delivery_ms=settings.delivery_ms,
        )
        return load, settings.running(counts), self.steady_qps(counts, mix)

    def _prefill_counts(
        self, qps: float, rates: _WorkerRates, present: Counts, most: Counts
    ) -> Iterator[int]:
        settings, count, last = self.settings, self.settings.fewest.prefill, 0
        if size := settings.sizes.prefill:
            room = (settings.most_devices - settings.sizes.generating) // size
            ample = 2 * math.ceil(qps / rates.prefill + 2)
            last = min(max(ample, present.prefill), room, most.prefill)
        while count <= last:
            yield count
            count = min(_next(count), present.prefill) if count < present.prefill else _next(count)

    def _fewest_generating(self, prefill: int, qps: float, rates: _WorkerRates) -> int:
        """By arithmetic, and so that the fleet has its least devices."""
        settings, overflow = self.settings, max(qps - prefill * rates.prefill, 0)
        needed = (qps - overflow) / rates.decode + overflow / rates.alone
        lacking = settings.least_devices - prefill * settings.sizes.prefill
        return max(math.ceil(needed), math.ceil(lacking / settings.sizes.generating), 1)

    def _steady_rates(self, mix: Mix) -> _WorkerRates:
        groups, request = self.settings.groups, self._stretched_request(mix)
        tpot_ms = self.settings.bounds.tpot_ms if request.decodes else math.inf

        def full(group: WorkerGroup, tpot_ms: float, local_share: float) -> Steady:
            states = (steady_state(group, request, ms, local_share) for ms in (tpot_ms, math.inf))
            return next(state for state in states if state.qps)

        prefill = full(groups[0], math.inf, 1).qps if len(groups) > 1 else 0.0
        decode, alone = (full(generating(groups), tpot_ms, share) for share in (0, 1))
        step_ms = (alone if self._can_overflow else decode).step_ms
        token_ms = step_ms / generating(groups).engine.tokens_per_step
        return _WorkerRates(prefill, decode.qps, alone.qps, token_ms)

    def _stretched_request(self, mix: Mix) -> MeanRequest:
        own, longer = self._request, mix.prompt / self._own_mix.prompt
        decodes = max(mix.answer - 1, 0.0)
        # A decode's context is its prompt, and on average so many tokens of its answer.
        answered = max(own.held - own.whole_prompt, 0) * mix.answer / self._own_mix.answer
        return dataclasses.replace(
            own,
            prompt=own.prompt * longer,
            pairs=own.pairs * longer**2,
            decodes=decodes,
            context=decodes * (mix.prompt + answered),
            cached=own.cached * longer,
            common=own.common * longer,
        )


def _bucket(value: float, ratio: float) -> int:
    return round(math.log(value, ratio))


def _next(count: int) -> int:
    return max(count + 1, int(count * _COUNT_STEP))
