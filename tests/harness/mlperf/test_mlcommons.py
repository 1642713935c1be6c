"""Our output under MLCommons' own tools. MLPERF_INFERENCE_DIR names their checkout."""

import os
import re
from pathlib import Path

import pandas as pd
import pytest

from harness.mlperf import rules
from harness.workload.load import load_workload
from harness.workload.mlperf_sets import MLPERF_SETS
from harness.workload.tokenizer import Tokenizer
from splitserve.config.spec import Spec
from tests.harness.mlperf import mlcommons
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving
from tests.harness.mlperf.test_logs import write_log
from tests.harness.workload.official_shape import openorca_frame

UNOFFICIAL = (
    "duration less than 600s|accuracy not met|performance_sample_count|minimum samples per query"
    "|does not cover all dataset"
)


@pytest.fixture
def checkout():
    if not (folder := os.environ.get("MLPERF_INFERENCE_DIR")):
        pytest.skip("MLPERF_INFERENCE_DIR does not name a checkout of mlcommons/inference")
    return Path(folder).resolve()


def test_rouge_agrees_with_mlperfs_script_to_four_decimals(
    checkout, smol_model, test_data, tmp_path
):
    prompts = test_data / "prompts/self_instruct_seed_tasks.jsonl"
    workload = load_workload(Spec(model=str(smol_model), workload=str(prompts)))
    dataset = tmp_path / "references.pkl"
    pd.DataFrame({"output": workload.references}).to_pickle(dataset)
    # A prompt shares words with its reference and has special tokens. One sample comes twice.
    answers = [*enumerate(workload.prompts), (0, workload.prompts[1])]
    log = write_log(tmp_path / "log.json", answers, "<i4")
    words = ("--log", log, "--model", smol_model, "--workload", prompts, "--json")
    ours = splitserve("accuracy", *words).document["scores"]
    assert ours == mlcommons.scores(checkout, log, dataset, smol_model) and ours["rouge2"] > 1


def run_scenario(checkout, folder, scenario, words, timed):
    """Returns the performance and the accuracy result."""
    both = (*words, "--scenario", scenario, "--out", folder / scenario, "--json")
    outcomes = [splitserve("bench", *both, *timed), splitserve("accuracy", *both)]
    assert not any(each.code for each in outcomes), [each.err for each in outcomes]
    logs = folder / scenario / "TEST06"
    theirs = mlcommons.verdict_of_test06(checkout, logs, scenario.title(), folder)
    assert (logs / "verify_accuracy.txt").read_text() == theirs and "complete" in theirs
    return [each.document for each in outcomes]


def objections_to(checkout, folder, scenarios):
    names = ("--submitter", "Org", "--system", "box", "--out", folder / "tree")
    assert not splitserve("submission", *(folder / each for each in scenarios), *names).code
    return mlcommons.objections(checkout, folder / "tree", folder)


@pytest.mark.parametrize("model", ["llama2-70b", "llama3.1-8b"])
def test_the_checker_objects_only_to_a_short_runs_model_data_and_length(
    checkout, tiny_model, tmp_path, model
):
    scenarios = ("server", "interactive", "offline")
    with serving(tokens_a_chunk=64) as mock:
        words = ("--url", mock.url, "--model", model, "--checkpoint", tiny_model)
        words += ("--workload", "sample")
        for scenario in scenarios:
            run_scenario(checkout, tmp_path, scenario, words, ("--qps", 100, "--min-queries", 459))
    objections = objections_to(checkout, tmp_path, scenarios)
    assert [each for each in objections if not re.search(UNOFFICIAL, each)] == []
    assert sum("duration less than 600s" in each for each in objections) == len(scenarios)


@pytest.mark.timeout(900)
def test_with_official_settings_the_checker_objects_only_to_the_duration(
    checkout, tiny_model, tmp_path, monkeypatch
):
    """A mock gives the reference answer to made-up prompts of the official number and lengths.

    It takes about four minutes, and the mock needs a free core to keep within Server's bounds.
    """
    monkeypatch.setattr(rules, "OFFICIAL_DURATION_S", 1.0)
    text, dataset = "a" * 147 + " " + "b" * 147, tmp_path / "open_orca.pkl"
    frame = openorca_frame(MLPERF_SETS["openorca"].prompt_lens().tolist())
    frame.assign(output=text).to_pickle(dataset)
    answer = Tokenizer(tiny_model).encode(text, add_special_tokens=False)
    with serving(answer=answer, tokens_a_chunk=1024) as mock:
        words = ("--url", mock.url, "--model", "llama2-70b", "--checkpoint", tiny_model)
        words += ("--workload", dataset, "--max-streams", 64)
        for scenario in ("server", "offline"):
            results = run_scenario(checkout, tmp_path, scenario, words, ("--qps", 250))
            assert all(each["official"] for each in results)
    objections = objections_to(checkout, tmp_path, ("server", "offline"))
    assert ["duration less than 600s" in each for each in objections] == [True, True], objections
