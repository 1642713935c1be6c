"""What a sweep does around its trials, with no process started."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from harness.mlperf.verdict import departures
from harness.sweep import layout_run, trial_runner
from harness.sweep.candidates import Candidate
from harness.sweep.deadline import Deadline
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import PoolSpec, Spec
from splitserve.errors import RunFailed
from splitserve.output_folder import OutputFolder
from splitserve.policy import bookkeeping
from tests.deploy.deployments import deployment_of
from tests.harness.mlperf.command import splitserve
from tests.splitserve.policy.fleet import Fleet

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("layout", ["1P+1D", "2P+2D", "2P+6D", "3P+5D", "4P+6D"])
def test_the_warm_up_makes_a_transfer_between_every_pair_of_workers(monkeypatch, layout):
    fleet, pairs, parsed = Fleet(layout), set(), parse_layout(layout)

    def route(_, num_requests, max_tokens=2):
        slot = fleet.arrive(3)
        if max_tokens > 1:
            pairs.add((fleet.verdicts[slot], bookkeeping.hand_off(fleet.books, slot, 0.0)))
        fleet.leave(slot)

    monkeypatch.setattr(trial_runner, "warm_up", route)
    trial_runner.warm_every_pair(None, parsed, Deadline())
    workers, count = range(len(fleet.books.workers)), parsed.prefill.count
    assert pairs == set(itertools.product(workers[:count], workers[count:]))


@pytest.mark.parametrize(
    ("has_served", "words"), [(True, "it failed while being measured"), (False, "it did not start")]
)
def test_a_layout_that_had_started_is_not_said_not_to_have(
    monkeypatch, tmp_path, tiny_model, has_served, words
):
    def die(runner, *_):
        runner.has_served = has_served
        raise RunFailed("decode-0 died: Killed")

    monkeypatch.setattr(trial_runner.TrialRunner, "run_trial", die)
    monkeypatch.setattr(layout_run, "deployment_of", lambda *_: deployment_of("1P+1D"))
    spec = Spec(model=str(tiny_model), workload="12:4")
    candidate = Candidate("1P+1D", deployment_of("1P+1D"))
    out = OutputFolder(tmp_path, "sweep")
    run = layout_run.LayoutRun(candidate, spec, load_workload(spec), out, print)
    run.measure(Deadline(), 0)
    assert run.row().limited_by == f"{words}: decode-0 died: Killed"


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ("trtllm", {"kv_cache_config": {"enable_block_reuse": True}}),
        ("vllm", {"enable_prefix_caching": True}),
        ("sglang", {"disable_radix_cache": False}),
    ],
)
def test_a_run_with_prefix_caching_in_any_pool_is_never_official(backend, keys):
    spec = Spec(model="llama2-70b", device="h200", backend=backend)
    workload = replace(load_workload(spec), official=True)
    assert departures(spec, workload) == []
    for change in ({"engine": keys}, {"prefill": PoolSpec(engine=keys)}):
        assert departures(structs.replace(spec, **change), workload) == ["prefix caching"]
    assert departures(spec, workload, prefix_caching=True) == ["prefix caching"]


def test_a_closed_loop_over_replicas_is_refused_by_name(tmp_path):
    (spec := tmp_path / "spec.toml").write_text("replicas = 2")
    outcome = splitserve("sweep", spec, "--concurrency", 4, "--out", tmp_path / "out")
    assert outcome.code == 2 and "replicas is 2" in outcome.err
