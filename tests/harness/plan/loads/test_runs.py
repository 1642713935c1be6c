"""Simulated runs of the reference machine, with settings from arithmetic alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from msgspec import structs

from harness.plan.api import groups_for, with_usual_length
from harness.plan.costs.steady import steady_qps
from harness.plan.from_spec.questions import load_of
from harness.plan.loads.run import TUNING, Effort
from harness.plan.simulator.run import simulate
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

REFERENCE = Spec(model="llama2-70b", device="rtx-pro-6000", devices=8, workload="openorca")


@cache
def prepared(layout, **changes):
    spec = structs.replace(REFERENCE, **changes)
    spec = spec if spec.concurrency else with_usual_length(spec)
    load = load_of(spec, load_workload(spec))
    return load, groups_for(spec, parse_layout(layout), load.workload)


def planned(layout, **changes):
    load, groups = prepared(layout, **changes)
    return load, load.most(groups, Effort(0.01, is_short=False))


def served(load, groups, qps, seconds, seed):
    """The queries of a run with admission, whether each was admitted, and whether on time."""
    queries = replace(load, seed=seed).queries(groups, qps, int(qps * seconds))
    outcome, bounds = simulate(groups, load.bounds, queries, may_refuse=True), load.bounds
    most_ms = outcome.ttft_ms + bounds.tpot_ms * (queries.output_lens - 1)
    on_time = (outcome.ttft_ms <= bounds.ttft_ms) & (outcome.latency_ms <= most_ms)
    return queries, np.isfinite(outcome.ttft_ms), on_time


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("2P+6D", {"scenario": "interactive"}),
        ("8A", {"scenario": "interactive"}),
        ("8A", {}),
        ("3P+5D", {}),
        ("5P+3A", {"workload": "3000:200", "tpot_ms": 60}),
        ("1P+3D", {"workload": "250:280", "scenario": "interactive"}),
        ("7P+12D", {}),
    ],
)
def test_a_planned_load_is_admitted_and_an_overload_keeps_its_goodput(layout, changes):
    load, rate = planned(layout, **changes)
    groups = rate.groups
    for seed in (1, 2):
        _, admitted, on_time = served(load, groups, 0.9 * rate.qps, 300, seed)
        assert admitted.all() and on_time.mean() > 0.99
        queries, admitted, on_time = served(load, groups, 3 * rate.qps, 300, seed)
        assert on_time.sum() / 300 > 0.95 * rate.qps and on_time[admitted].mean() > 0.9
        # Of those that wait, long prompts run out of time first. Answers' lengths are not known.
        for lens, rel in ((queries.prompt_lens, 0.15), (queries.output_lens, 0.03)):
            assert lens[admitted].mean() == pytest.approx(lens.mean(), rel=rel)


def test_longer_answers_than_planned_are_shed_at_the_planned_rate():
    _, rate = planned("2P+6D", workload="250:280", scenario="interactive")
    heavier, _ = prepared("2P+6D", workload="250:900", scenario="interactive")
    _, admitted, on_time = served(heavier, rate.groups, 0.9 * rate.qps, 1200, 1)
    assert not admitted.all() and on_time[admitted][-1000:].mean() > 0.8


@pytest.mark.parametrize("seed", range(10))
def test_a_load_unlike_the_plans_is_not_refused_at_85_percent_of_what_it_allows(seed):
    rng = np.random.default_rng(seed)
    layout = rng.choice(["1A", "3A", "1P+1D", "2P+3D", "2P+2A"]).item()
    prompt, answer = (int(np.exp(rng.uniform(*np.log(each)))) for each in ((60, 1500), (30, 600)))
    workload = f"{prompt // 2}-{2 * prompt}:{answer // 2}-{3 * answer // 2}"
    load, _ = prepared(layout, workload=workload)
    _, rate = planned(layout, workload="3000:300")
    allowed = load.most(rate.groups, Effort(0.01, is_short=False))
    assert allowed.valid
    assert served(load, rate.groups, 0.85 * allowed.qps, 600, seed + 1)[1].all()


@pytest.mark.parametrize(
    ("layout", "device", "workload", "tpot_ms"),
    [("3A", "h100", "33-100:7-30", 25), ("1A", "b200", "openorca", 15)],
)
def test_the_queue_costs_no_rate_where_steps_wait_for_their_launch(
    layout, device, workload, tpot_ms
):
    keys = {"model": "llama3.1-8b", "device": device, "workload": workload, "tpot_ms": tpot_ms}
    load, groups = prepared(layout, **keys)
    effort = Effort(0.01, is_short=False)
    assert (
        load.most(groups, effort).qps
        > 0.97 * replace(load, has_queue=False).most(groups, effort).qps
    )


def test_a_closed_loop_obeys_littles_law_and_pays_for_its_start_and_drain():
    load, groups = prepared("2A", workload="820-1024:820-1024", concurrency=64)
    run = load.run(groups, 64)
    point = load.point(run)
    assert (point.concurrency, point.num_queries) == (64, 640)
    assert 0.9 * 64 < point.qps * run.outcome.latency_ms.mean() / 1000 < 64
    assert point.ttft_median_ms < point.ttft_mean_ms < point.ttft_p99_ms / 3
    assert point.tokens_per_s == pytest.approx(64 * 1000 / point.tpot_median_ms, rel=0.1)


def test_a_closed_loop_goes_on_for_the_duration_asked():
    load, groups = prepared("1A", workload="100:20", concurrency=4, min_duration_s=60)
    assert 57_000 < load.run(groups, 4).outcome.last_sent_ms < 66_000


@pytest.mark.parametrize("layout", ["2A", "1P+1D", "1P+1A"])
@pytest.mark.parametrize("short", [True, False])
def test_a_rate_far_above_capacity_delivers_only_what_is_possible(layout, short):
    load, groups = prepared(layout, workload="250:28", min_duration_s=60)
    possible = 28 * steady_qps(groups, load.request)
    for qps in (200, 2000):
        delivered = load.point(load.run(groups, qps, short=short)).tokens_per_s
        assert 0.5 * possible < delivered < 1.02 * possible


def trace_file(path, times_s, prompt_lens):
    rows = (f"{time:.6f},{prompt},40" for time, prompt in zip(times_s, prompt_lens, strict=True))
    path.write_text("\n".join(["timestamp,input_length,output_length", *rows]))
    return str(path)


def test_a_trace_is_judged_on_all_its_rows(tmp_path):
    times_s = np.cumsum(np.random.default_rng(0).exponential(0.1, 30_000))
    lens = np.repeat([1500, 100], 15_000)
    rates = {}
    for name, order in (("first", lens), ("last", lens[::-1])):
        load, rate = planned("2A", workload=trace_file(tmp_path / f"{name}.csv", times_s, order))
        assert len(rate.queries.arrivals_ms) == 30_000
        rates[name] = rate.qps
        short = load.most(rate.groups, TUNING)
        assert short.qps == pytest.approx(rate.qps, rel=0.15)
    assert rates["last"] == pytest.approx(rates["first"], rel=0.15)


def test_a_traces_bursts_are_part_of_its_planned_load(tmp_path):
    gaps_s = np.tile(np.repeat([0.02, 0.2], 500), 3)
    path = trace_file(tmp_path / "bursts.csv", np.cumsum(gaps_s), np.full(3000, 300))
    load, rate = planned("2A", workload=path)
    groups = rate.groups
    assert served(load, groups, rate.qps, 6000 / rate.qps, 0)[1].all()


def test_requests_that_share_a_coarse_timestamp_do_not_all_come_at_once(tmp_path):
    times_s = np.cumsum(np.random.default_rng(0).exponential(0.1, 1500))
    lens = np.full(1500, 2000)
    fine, coarse = (
        planned("1A", workload=trace_file(tmp_path / name, times, lens))
        for name, times in (("fine.csv", times_s), ("coarse.csv", times_s // 3 * 3))
    )
    assert coarse[1].qps == pytest.approx(fine[1].qps, rel=0.2) and coarse[1].qps
    assert any("share their time" in note for note in coarse[0].workload.notes)
