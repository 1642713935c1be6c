"""A sweep's prefix cache: when it is on, and what a trial may find in it."""

import json

import pytest

from harness.mlperf.trial import TrialOptions
from harness.sweep.deadline import Deadline
from harness.sweep.deployment import deployment_of
from harness.sweep.trial_runner import TrialRunner
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.harness.mlperf.command import splitserve

KEYS = {"model": "llama3.1-8b", "device": "h100", "devices": 1, "backend": "emulated"}
KEYS |= {"block_size": 16, "concurrency": 1, "min_queries": 8}


@pytest.mark.parametrize(
    ("flags", "hit_rate"),
    [
        ((), None),
        (("--shared-prefix", 64), 0.64 * 7 / 8),
    ],
)
def test_the_cache_is_on_only_for_stated_sharing(tmp_path, flags, hit_rate):
    words = [word for key, value in KEYS.items() for word in (f"--{key.replace('_', '-')}", value)]
    words += ["--workload", "100:4", *flags, "--layout", "1A", "--out", tmp_path, "--json"]
    results = splitserve("sweep", *words).document
    [row] = results["layouts"]
    assert results["spec"]["prefix_caching"] == (hit_rate is not None)
    for point in (row, row["predicted"], row["confirmed"]):
        assert point["cache_hit_rate"] == pytest.approx(hit_rate)
    assert any("prefix caching" in note for note in results["notes"]) == (hit_rate is not None)


def test_real_prompts_hit_neither_an_earlier_trial_nor_an_earlier_pass(tmp_path):
    rows = ({"input_ids": [500] * 32 + [row] * 32, "max_tokens": 3} for row in range(300, 304))
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = Spec(**KEYS, workload=str(path), prefix_caching=True)
    workload = load_workload(spec)
    deployment = deployment_of(spec, parse_layout("1A"), workload, None)
    runner = TrialRunner(deployment, workload, tmp_path, Deadline(), print)
    try:
        trials = [runner.run_trial(spec, 0, tmp_path / name, TrialOptions()) for name in "ab"]
    finally:
        runner.close()
    assert [each.cache_hit_rate for each in trials] == [3 * 32 / (4 * 64)] * 2
