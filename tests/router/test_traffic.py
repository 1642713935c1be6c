"""From routers' counts to the verdict, its words and its metrics."""

from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client import generate_latest

from harness.cli.traffic_lines import traffic_lines
from harness.endpoint_status import samples_in, traffic_in
from router import counters
from router.traffic_metrics import traffic_metrics
from splitserve.config.deployment import Bounds, PlannedLoad
from splitserve.config.layout import parse_layout
from splitserve.traffic.verdict import CAUSES, traffic_of

BOUNDS = Bounds(1000, 50)
# Of one replica, and there are two.
PLAN = PlannedLoad(qps=5, concurrency=20, prompt_tokens=1000, answer_tokens=100, hit_rate=0.5)


class Ended(SimpleNamespace):
    def __init__(self, **changes):
        usual = {"num_prompt_tokens": 1000, "num_cached": 500, "length": 100, "is_finished": True}
        super().__init__(**usual | {"ttft_ms": 200, "tpot_ms": 20} | changes)

    def __len__(self):
        return self.length

    def stages(self):
        return None


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000.0)
    monkeypatch.setattr(counters, "time", SimpleNamespace(time=lambda: clock.now_s))
    return clock


def verdict(clock, routers, bounds=BOUNDS, **state):
    groups = [SimpleNamespace(admission=PLAN)]
    deployment = SimpleNamespace(
        layout=parse_layout("1P+2D"), replicas=2, groups=groups, bounds=bounds
    )
    recents = [each.window.recent(clock.now_s, deployment) for each in routers]
    traffic = traffic_of([msgspec.structs.replace(each, **state) for each in recents])
    text = generate_latest(SimpleNamespace(collect=lambda: traffic_metrics(traffic))).decode()
    assert traffic_in(samples_in(text)) == traffic  # as `status --url` sees it
    return traffic


def served(clock, answers, gap_s=0.125, workers=(2, 4), refusal=None, bounds=BOUNDS):
    """Two routers take turns."""
    routers = [counters.RouterCounters(), counters.RouterCounters()]
    for index, answer in enumerate(answers):
        router = routers[index % 2]
        router.note_workers(*(workers if index == 3 else (2, 4)))
        router.arrive(answer)
        router.end(answer, refusal, bounds)
        clock.now_s += gap_s
    return routers


@pytest.mark.parametrize(
    ("cause", "answer", "load", "state", "words"),
    [
        ("prefill_workers_missing", {}, {"workers": (1, 4)}, {}, "only 1 of 2 prefill"),
        ("decode_workers_missing", {}, {"workers": (2, 3)}, {}, "only 3 of 4 generating"),
        ("more_load", {}, {"gap_s": 0.05}, {}, "20.00 requests/s against 10.00"),
        ("more_clients", {}, {}, {"in_flight": 25}, "50 against 40"),
        ("longer_prompts", {"num_prompt_tokens": 2000, "num_cached": 1000}, {}, {}, "2,000 tokens"),
        ("longer_answers", {"length": 150}, {}, {}, "150 tokens against 100"),
        ("fewer_hits", {"num_cached": 100}, {}, {}, "10% against 50%"),
        ("prefill_slower", {}, {}, {"prefill_slowdown": 1.5}, "prefill steps take 1.50 times"),
        ("decode_slower", {}, {}, {"decode_slowdown": 2.0}, "generating steps take 2.00 times"),
        (None, {"length": 105, "num_cached": None}, {}, {}, "no mean is far from the plan"),
    ],
)
def test_each_cause_is_named_alone_and_only_for_a_miss(clock, cause, answer, load, state, words):
    on_time = verdict(clock, served(clock, [Ended(**answer)] * 200, **load), **state)
    assert (on_time.missed, on_time.causes, on_time.within_bounds) == (False, (), 1)
    late = verdict(clock, served(clock, [Ended(ttft_ms=1500, **answer)] * 200, **load), **state)
    assert late.missed and late.causes == ((cause,) if cause else ())
    assert words in traffic_lines(late)[-1] and cause in (*CAUSES, None)


def test_a_burst_is_blamed_though_the_mean_is_low_and_is_forgotten_after_a_minute(clock):
    routers = served(clock, [Ended()] * 100, gap_s=0.01, refusal="ttft")
    routers[0].hold_off(100)
    clock.now_s += 50
    traffic = verdict(clock, routers)
    assert (traffic.causes, traffic.seen.peak_qps) == (("bursts",), 40)
    assert traffic_lines(traffic)[0].endswith("0% of 200 requests within the bounds; 200 refused")
    clock.now_s += 10
    traffic = verdict(clock, routers)
    assert (traffic.missed, traffic.within_bounds, traffic.seen.qps) == (False, None, 0)
    assert traffic_lines(traffic)[0].endswith("no request has ended")


@pytest.mark.parametrize(("num_late", "missed", "p99"), [(2, False, 200), (3, True, 1500)])
def test_each_bound_may_be_missed_by_what_the_percentile_allows(clock, num_late, missed, p99):
    late = [Ended(ttft_ms=1500)] * num_late + [Ended(tpot_ms=60)] * 2
    traffic = verdict(clock, served(clock, late + [Ended()] * (200 - len(late))))
    assert (traffic.missed, traffic.within_bounds) == (missed, (198 - num_late) / 200)
    assert traffic.ttft_ms == {"50": 200, "90": 200, "99": p99}


def test_a_client_that_leaves_counts_by_what_it_got(clock):
    gone = {"is_finished": False, "length": 0, "tpot_ms": None}
    answers = [Ended(**gone), Ended(**gone, ttft_ms=5000), Ended(is_finished=False)]
    outcomes = verdict(clock, served(clock, answers)).outcomes
    assert {name: n for name, n in outcomes.items() if n} == {"late_ttft": 1, "within": 1}


@pytest.mark.parametrize("refusal", [None, "queue_full", "unavailable"])
def test_without_bounds_only_unanswered_requests_miss(clock, refusal):
    routers = served(clock, [Ended(ttft_ms=9e4)] * 10, refusal=refusal, bounds=None)
    traffic = verdict(clock, routers, bounds=None)
    assert traffic.missed == bool(refusal) and "no bounds" in traffic_lines(traffic)[0]
