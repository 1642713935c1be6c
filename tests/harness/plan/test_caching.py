"""When prefixes are cached, from the plan to the files that serve it."""

import json
from pathlib import Path

import pytest

from harness.mlperf.rules import for_mlperf_run
from harness.plan.api import groups_for
from harness.resolve import resolve
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve
from tests.harness.plan.plans import model_folder

RELEASED_PLAN = Path(__file__).parents[2] / "promises/format-1/plan"
SMALL = {"model": "llama3.1-8b", "device": "h100", "workload": "200:20"}


def deployed(folder, out, *flags):
    """Whether each pool caches, and what the user was told."""
    outcome = splitserve("deploy", "--from", folder, "--target", "shell", "--out", out, *flags)
    assert outcome.code == 0, outcome.err
    groups = json.loads((out / "deployment.json").read_text())["groups"]
    return {group["engine"]["prefix_caching"] for group in groups}, outcome.err


@pytest.mark.parametrize(("given", "is_on"), [(None, True), (True, True), (False, False)])
def test_every_pool_caches_unless_told_not_to(tmp_path, given, is_on):
    unplanned = model_folder(tmp_path, architectures=["MambaForCausalLM"], state_size=16)
    for model in ("llama3.1-8b", str(unplanned)):
        spec = Spec(model=model, device="h100", prefix_caching=given)
        groups = groups_for(spec, parse_layout("1P+1D"), None)
        assert [group.engine.prefix_caching for group in groups] == [is_on, is_on]
        assert (groups[0].costs is None) == (model != "llama3.1-8b")


@pytest.mark.parametrize(
    ("keys", "is_on"),
    [
        ({}, False),
        ({"prefix_caching": True}, True),
        ({"shared_prefix": 100}, True),
        ({"shared_prefix": 100, "prefix_caching": False}, False),
    ],
)
def test_an_mlperf_run_caches_only_if_asked_or_its_workload_states_its_sharing(keys, is_on):
    spec = Spec(**SMALL, backend="emulated", **keys)
    workload = load_workload(spec)
    assert for_mlperf_run(spec, workload).prefix_caching is is_on
    [group] = resolve(spec, parse_layout("1A"), workload, benchmark=True).groups
    assert group.engine.prefix_caching is is_on


@pytest.mark.parametrize("is_on", [True, False])
def test_a_stored_plan_is_served_as_it_says_and_a_flag_against_it_plans_afresh(tmp_path, is_on):
    flags = [f"--{key}={value}" for key, value in SMALL.items()]
    flags += ["--layout=1A", "--min-queries=500", *["--no-prefix-caching"] * (not is_on)]
    assert splitserve("plan", *flags, "--out", tmp_path / "plan").code == 0
    same, other = ("--prefix-caching", "--no-prefix-caching")[:: 1 if is_on else -1]
    for words in ((), (same,)):
        pools, said = deployed(tmp_path / "plan", tmp_path / "out", *words)
        assert pools == {is_on} and "afresh" not in said
    pools, said = deployed(tmp_path / "plan", tmp_path / "out", other)
    assert pools == {not is_on} and "prefix_caching changed" in said


def test_a_plan_stored_before_there_was_a_cache_is_served_without_one(tmp_path):
    for words in ((), ("--no-prefix-caching",)):
        pools, said = deployed(RELEASED_PLAN, tmp_path, *words)
        assert pools == {False} and "afresh" not in said
