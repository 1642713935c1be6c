"""When to add and drain workers. Pure: it is told the time and the counters, and nothing ahead.

It grows at once when the forecast passes what the fleet serves. It changes to a cheaper fleet only
if that would have served every forecast for some time, and the saving repays the workers that must
start. Workers that are to go stay until those that replace them serve.
"""

import math
import operator
from collections import deque
from typing import NamedTuple

from harness.autoscale.capacity import Capacity
from harness.autoscale.forecast import Forecast, RecentMean
from harness.autoscale.sample import Mix, mix_of, spreads_of
from harness.autoscale.settings import Counts
from splitserve.config.layout import MAX_WORKERS

# In leads: the time from a decision until a new worker is of full use.
_REPAY_LEADS = 5  # within which a saving must repay the starts
_PATIENCE_LEADS, _MOST_PATIENCE_LEADS = 5, 160  # with a worker that does not start
_DOUBT_LEADS = 10  # over which doubt in the simulated capacity fades
_LEAST_HOLD_S = 30.0
# A new fleet has room to spare, so that steady traffic does not move it back and forth. A smaller
# one has more, and at least so many standard errors of the load.
_GROWTH_ROOM, _SHRINK_ROOM, _SHRINK_SIGMAS = 0.03, 0.06, 3
_DOUBT_STEP, _LARGEST_DOUBT_STEP, _MOST_DOUBT = 1.1, 1.5, 8.0
_LEAST_DRIFT = 0.03  # of a mean length, to count
_LEAST_SPREAD = 0.3  # real lengths vary even if the sample's do not
_NO_CEILING = Counts(MAX_WORKERS // 2, MAX_WORKERS // 2)


class Totals(NamedTuple):
    """The routers' counters."""

    arrivals: int
    prompt_tokens: float  # of those
    refused: int  # for lack of room
    completed: int
    answer_tokens: float  # of those
    held_off: int = 0  # refused by a frontend, and so not among the arrivals


class Reading(NamedTuple):
    totals: Totals
    in_flight: int
    waiting: int
    slowdown: float  # the workers' step times over the planned ones
    ready: Counts
    asked: Counts  # ready or starting


class Decision(NamedTuple):
    counts: Counts
    reason: str


class Autoscaler:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, settings = capacity, capacity.settings
        self._settings, tick_s = settings, settings.tick_s
        self._lead_s = settings.start_s + capacity.cold_s + tick_s
        self._rate = RecentMean(tick_s, lambda mean: mean, 0.0)
        usual, spreads = mix_of(capacity.workload), spreads_of(capacity.workload)
        self._prompt = _recent_length(tick_s, usual.prompt, spreads.prompt)
        self._answer = _recent_length(tick_s, usual.answer, spreads.answer)
        self.mix = capacity.rounded(usual)
        self._forecast = Forecast(tick_s, self._lead_s)
        # An idle worker is kept for as long as it would cost to start it again.
        hold_s = max(self._lead_s, _LEAST_HOLD_S)
        self._needs: deque[float] = deque(maxlen=math.ceil(hold_s / tick_s))  # in devices
        self._in_flight: deque[int] = deque(maxlen=self._needs.maxlen)
        self._last: tuple[float, Reading] | None = None
        self._target: Counts | None = None
        self._reason = ""
        self._next_shrink_s = self._next_doubt_s = self._progress_s = self._retry_s = -math.inf
        self._doubt = 1.0
        self._patience_s = _PATIENCE_LEADS * self._lead_s
        self._ceiling = _NO_CEILING

    def step(self, now_s: float, reading: Reading | None) -> Decision | None:
        """Called every `tick_s`. Nothing changes without two good readings in a row."""
        last, self._last = self._last, reading and (now_s, reading)
        if not (reading and last) or min(news := _since(last[1].totals, reading.totals)) < 0:
            self._needs.clear()
            self._progress_s = now_s
            return None
        offered, tick_s = news.arrivals + news.held_off, now_s - last[0]
        self._rate.add(offered, tick_s, offered)
        self._prompt.add(news.prompt_tokens, news.arrivals, news.arrivals)
        self._answer.add(news.answer_tokens, news.completed, news.completed)
        mix = self._follow_lengths()
        self._weigh_refusals(now_s, offered / tick_s, news, reading, mix)
        self._watch_starts(now_s, last[1], reading)
        target = self._target = self._choose(now_s, reading, mix)
        counts = self._on_the_way(target, reading)
        if counts == reading.asked:
            return None
        reason, self._reason = self._reason, ""
        return Decision(counts, reason or f"to reach {self._settings.layout(target)}")

    def first_counts(self, qps: float, mix: Mix) -> Counts:
        """The fleet to start with, for a load that is known."""
        need = qps * (1 + _SHRINK_ROOM)
        return self._cheapest(need, self._capacity.rounded(mix), Counts(0, 0))

    def _follow_lengths(self) -> Mix:
        """Simulated capacities change in steps, so chance alone must not move the lengths."""
        recent = (self._prompt, self._answer)
        seen = self._capacity.rounded(Mix(*(each.mean for each in recent)))
        moved = (
            new if abs(each.mean / old - 1) > max(_LEAST_DRIFT, 2 * each.error) else old
            for old, new, each in zip(self.mix, seen, recent, strict=True)
        )
        self.mix = Mix(*moved)
        return self.mix

    def _choose(self, now_s: float, reading: Reading, mix: Mix) -> Counts:
        capacity, settings, rate = self._capacity, self._settings, self._rate
        device_s = capacity.request_device_s(mix)
        forecast = self._forecast.ahead(rate.mean * device_s) / device_s
        backlog = max(reading.waiting - rate.mean * settings.bounds.ttft_ms / 1000, 0)
        need = (forecast + backlog / self._lead_s) * self._doubt * max(reading.slowdown, 1)
        self._needs.append(need * device_s)
        self._in_flight.append(reading.in_flight)
        error = math.hypot(rate.error, max(self._prompt.error, self._answer.error))

        target = self._target or reading.asked
        if not self._is_allowed(target):
            is_stuck = self._ceiling != _NO_CEILING
            why = "has workers that did not start" if is_stuck else "is outside the limits"
        elif capacity.qps(target, mix) < need / (1 + error):
            why = f"serves {_qps(capacity.qps(target, mix))}"
            need *= 1 + _GROWTH_ROOM
        elif now_s >= self._next_shrink_s and self._is_settled():
            self._next_shrink_s = now_s + self._lead_s / 2
            need = max(self._needs) / device_s * (1 + max(_SHRINK_ROOM, _SHRINK_SIGMAS * error))
            cheaper = self._cheapest(need, mix, target)
            if settings.num_devices(cheaper) >= settings.num_devices(target):
                return target
            why = "is more than that takes"
        else:
            return target
        chosen = self._cheapest(need, mix, target)
        if chosen != target:
            served = capacity.qps(chosen, mix)
            self._reason = (
                f"{_qps(rate.mean)} requests/s of {mix.prompt:,.0f} + {mix.answer:,.0f} tokens, "
                f"with {reading.waiting} waiting, call for room for {_qps(need)}; "
                f"{settings.layout(target)} {why}, and "
                f"{settings.layout(chosen)} serves {_qps(served)}"
            ) + ", the most within the limits" * (served < need)
        return chosen

    def _is_settled(self) -> bool:
        """Answers are counted when they end. Until then, longer ones show only by piling up."""
        before, now = self._in_flight[0], self._in_flight[-1]
        is_piling_up = now - before > _SHRINK_SIGMAS * math.sqrt(now + before)
        return len(self._needs) == self._needs.maxlen and not is_piling_up

    def _cheapest(self, qps: float, mix: Mix, present: Counts) -> Counts:
        return self._capacity.cheapest(qps, mix, present, self._ceiling, 1 / _REPAY_LEADS)

    def _is_allowed(self, counts: Counts) -> bool:
        settings = self._settings
        limits = zip(settings.fewest, counts, self._ceiling, strict=True)
        has_room = self._ceiling == _NO_CEILING
        least = settings.least_devices * has_room
        return least <= settings.num_devices(counts) <= settings.most_devices and all(
            fewest <= count <= most for fewest, count, most in limits
        )

    def _on_the_way(self, target: Counts, reading: Reading) -> Counts:
        """Until the target's workers are ready the others stay, as far as there are devices."""
        if all(map(operator.ge, reading.ready, target)):
            return target
        counts = [*map(max, target, map(min, reading.asked, self._ceiling))]
        while self._settings.num_devices(Counts(*counts)) > self._settings.most_devices:
            counts[counts[0] == target.prefill] -= 1
        return Counts(*counts)

    def _weigh_refusals(
        self, now_s: float, last_qps: float, news: Totals, reading: Reading, mix: Mix
    ) -> None:
        """Refusals at a load that should be served show bursts or misses that the model lacks."""
        self._doubt **= 1 - self._settings.tick_s / (_DOUBT_LEADS * self._lead_s)
        allowed = news.arrivals * (1 - self._settings.bounds.percentile / 100)
        if reading.ready != reading.asked:  # refusals outlast the shortage that caused them
            self._next_doubt_s = now_s + self._lead_s
        if news.refused + news.held_off <= allowed or now_s < self._next_doubt_s:
            return
        qps = max(self._rate.mean, last_qps) * self._doubt
        if qps and (room := self._capacity.qps(reading.ready, mix) / qps) > 1:
            step = min(_DOUBT_STEP * room, _LARGEST_DOUBT_STEP)
            self._doubt = min(self._doubt * step, _MOST_DOUBT)
            self._next_doubt_s = now_s + self._lead_s

    def _watch_starts(self, now_s: float, last: Reading, reading: Reading) -> None:
        """Do without workers that do not come, and be twice as patient when asking again."""
        ready, asked = reading.ready, reading.asked
        if now_s >= self._retry_s:
            self._ceiling = _NO_CEILING
        if any(map(operator.gt, ready, last.ready)) or all(map(operator.ge, ready, asked)):
            self._progress_s = now_s
        elif now_s - self._progress_s > self._patience_s:
            limits = zip(ready, asked, self._settings.fewest, self._ceiling, strict=True)
            self._ceiling = Counts(
                *(max(has, fewest) if has < wants else most for has, wants, fewest, most in limits)
            )
            self._progress_s, self._retry_s = now_s, now_s + _PATIENCE_LEADS * self._lead_s
            self._patience_s = min(2 * self._patience_s, _MOST_PATIENCE_LEADS * self._lead_s)


def _recent_length(tick_s: float, usual: float, spread: float) -> RecentMean:
    return RecentMean(tick_s, lambda mean: (max(spread, _LEAST_SPREAD) * mean) ** 2, usual)


def _since(before: Totals, now: Totals) -> Totals:
    """Some are negative if a router has restarted."""
    return Totals._make(new - old for old, new in zip(before, now, strict=True))


def _qps(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
