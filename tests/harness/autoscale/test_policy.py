"""The policy, fed counters by hand."""

import copy

import pytest
from msgspec import structs

from harness.autoscale.forecast import Forecast, RecentMean
from harness.autoscale.policy import Autoscaler, Reading, Totals
from harness.autoscale.sample import Mix
from harness.autoscale.settings import Counts

MIX = Mix(2000, 20)


class Bench:
    """Workers are ready a tick after they are asked for, up to `can_start` of them."""

    def __init__(self, capacity, counts, **settings):
        self.capacity = copy.copy(capacity)
        self.capacity.settings = self.settings = structs.replace(capacity.settings, **settings)
        self.policy, self.ready, self.asked = Autoscaler(self.capacity), counts, counts
        self.can_start, self.totals = Counts(99, 99), Totals(0, 0, 0, 0, 0)
        self.now_s, self.in_flight, self.decisions = 0, 0, []
        self.qps = capacity.qps(counts, capacity.rounded(MIX))

    def run(self, duration_s, load, *, waiting=0, slowdown=1.0, refused=0, piling=0, mix=MIX):
        """`load` is a share of what the first fleet serves, or None for no metrics."""
        for _ in range(int(duration_s / self.settings.tick_s)):
            self.now_s += self.settings.tick_s
            self.ready = Counts(*map(min, self.asked, self.can_start))
            count = round((load or 0) * self.qps * self.settings.tick_s)
            news = (count, count * mix.prompt, refused, count, count * mix.answer, 0)
            self.totals = Totals(*map(sum, zip(self.totals, news, strict=True)))
            self.in_flight += piling
            reading = Reading(
                self.totals, self.in_flight, waiting, slowdown, self.ready, self.asked
            )
            if decision := self.policy.step(self.now_s, None if load is None else reading):
                self.asked = decision.counts
                self.decisions.append(decision)
        return self.settings.num_devices(self.asked)


@pytest.fixture
def bench(capacity):
    bench = Bench(capacity, Counts(0, 3))
    assert bench.run(300, 0.9) == 3 and not bench.decisions
    return bench


def test_it_grows_at_the_first_sign_and_shrinks_only_after_a_while(bench):
    assert bench.run(10, 1.8) >= 5
    assert "3A serves" in bench.decisions[0].reason
    assert bench.run(30, 0.2) >= 5
    assert bench.run(200, 0.2) == 1


@pytest.mark.parametrize("sign", [{"waiting": 1500}, {"slowdown": 1.4}, {"refused": 50}])
def test_a_backlog_slow_steps_or_refusals_add_workers_at_the_same_rate(bench, sign):
    assert bench.run(30, 0.9, **sign) > 3


def test_longer_prompts_add_workers_at_the_same_rate(bench):
    assert bench.run(20, 0.9, mix=Mix(3200, 20)) > 3


def test_it_keeps_its_workers_while_unfinished_answers_pile_up(bench):
    assert bench.run(200, 0.2, piling=100) == 3
    assert bench.run(200, 0.2) == 1


def test_missing_metrics_and_a_restarted_router_change_nothing(bench):
    bench.run(3600, None)
    bench.totals = Totals(0, 0, 0, 0, 0)
    bench.run(30, 0.9)
    bench.totals = Totals(0, 0, 0, 0, 0)
    bench.run(300, 0.9)
    assert not bench.decisions


def test_it_stays_within_the_limits(capacity):
    bench = Bench(capacity, Counts(0, 3), least_devices=2, most_devices=4)
    assert bench.run(300, 5) == 4
    assert "the most within the limits" in bench.decisions[0].reason
    assert bench.run(900, 0) == 2
    assert all(2 <= bench.settings.num_devices(each.counts) <= 4 for each in bench.decisions)


def test_workers_that_never_start_cost_none_that_serve_and_are_tried_again(bench):
    bench.can_start = Counts(0, 3)
    bench.run(1200, 1.8)
    assert all(each.counts.generating >= 3 for each in bench.decisions)
    assert any("did not start" in each.reason for each in bench.decisions)
    assert len(bench.decisions) < 10
    bench.can_start = Counts(99, 99)
    assert bench.run(2400, 1.8) >= 5 and bench.ready == bench.asked


def test_a_pool_is_drained_only_once_its_replacements_serve(capacity):
    bench = Bench(capacity, Counts(5, 1))
    bench.can_start, bench.qps = Counts(5, 1), 10
    bench.run(150, 1, mix=Mix(200, 3000))
    assert bench.asked.generating > 1 and bench.asked.prefill == 5
    bench.can_start = Counts(99, 99)
    bench.run(20, 1, mix=Mix(200, 3000))
    assert bench.asked.prefill < 2


def test_a_recent_mean_averages_steady_traffic_and_forgets_it_at_a_step():
    rate = RecentMean(2, lambda mean: mean, 0)
    for count in [4, 8] * 100:
        rate.add(count, 2, count)
    assert rate.mean == pytest.approx(3)
    for _ in range(3):
        rate.add(18, 2, 18)
    assert rate.mean == pytest.approx(9)


def test_a_forecast_continues_a_ramp_but_not_a_step():
    ramp, step = Forecast(10, 100), Forecast(10, 100)
    assert [ramp.ahead(100 + n) for n in range(300)][-1] == pytest.approx(409, abs=5)
    assert max(step.ahead(load) for load in [100] * 50 + [300] * 50) < 330
