from pathlib import Path

import numpy as np
import pytest

from harness.workload.load import load_workload
from harness.workload.samples import sampler
from splitserve.config.spec import Spec
from splitserve.errors import BadInput


def load(**keys):
    return load_workload(Spec(**{"model": "llama2-70b"} | keys))


@pytest.mark.parametrize(("weights", "mean"), [("nvfp4", 272), ("fp8", 290)])
def test_openorca_answers_are_the_models_own_at_its_precision(weights, mean):
    workload = load(weights=weights)
    assert (workload.name, len(workload), workload.max_output_tokens) == ("openorca", 24576, 1024)
    assert workload.output_lens.mean() == pytest.approx(mean, abs=0.5)
    assert not workload.official


def test_cnndm_answers_run_to_their_limit():
    workload = load(model="llama3.1-8b")
    assert (workload.name, len(workload), set(workload.output_lens)) == ("cnndm", 13368, {128})


def test_fixed_lengths_give_distinct_repeatable_prompts():
    spec = Spec(model="llama2-70b", workload="40:7")
    first, again = (
        list(map(sampler(load_workload(spec), spec, 32000), range(50))) for _ in range(2)
    )
    assert first == again
    assert len({tuple(sample.token_ids[:4]) for sample in first}) == 50
    assert {(len(s.token_ids), s.max_tokens, s.ignore_eos) for s in first} == {(40, 7, True)}


def test_the_sample_has_prompts_and_references(tiny_model):
    workload = load(model=str(tiny_model))
    assert len(workload) == len(workload.prompts) == len(workload.references) == 32
    assert np.all(workload.output_lens == 64) and not workload.ignore_eos


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workload": "openorka"}, "did you mean openorca"),
        ({"workload": "0:5"}, "at least one token"),
        ({"workload": "4000:500"}, "context of 4,096 tokens: set --max-output-tokens to 96"),
        ({"workload": "100:50", "max_seq_len": 120}, "raise --max-seq-len to 150"),
        ({"workload": str(Path(__file__).with_name("pickles"))}, "is a folder without"),
        ({"workload": "x" * 5000}, "unknown workload"),
        ({"workload": "~nobody-of-this-name/a.csv"}, "unknown workload"),
        ({"columns": ("prompt=a",)}, "--column is for a workload file"),
    ],
)
def test_a_wrong_workload_is_refused_with_the_cause(keys, message):
    with pytest.raises(BadInput, match=message):
        load(**keys)


def test_ranges_of_lengths_are_drawn_uniformly_and_apart():
    workload = load_workload(Spec(model="llama3.1-8b", workload="820-1024 : 10\u201320"))
    assert workload.name == "820-1024:10-20"
    assert set(workload.prompt_lens) == set(range(820, 1025))
    assert np.ptp(np.bincount(workload.output_lens)[10:]) <= 1
    assert workload.prompt_lens.mean() == pytest.approx(922, abs=0.1)
    assert abs(np.corrcoef(workload.prompt_lens, workload.output_lens)[0, 1]) < 0.1
    assert (workload.longest_request, workload.max_output_tokens) == (1044, 20)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [("9-5:5", "smaller end first"), ("5:0-5", "at least one token"), ("5-999999:5", "context")],
)
def test_a_wrong_range_is_refused(lengths, message):
    with pytest.raises(BadInput, match=message):
        load_workload(Spec(model="llama3.1-8b", workload=lengths))
