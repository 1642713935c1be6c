"""The public files, against the standard library's and pandas' reading of them."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.derive_quantiles import derive
from harness.workload.load import load_workload
from harness.workload.mlperf_sets import QUANTILES_FILE
from harness.workload.tokenizer import Tokenizer
from splitserve.config.spec import Spec
from tests.harness.workload.official_shape import openorca_frame

LENGTHS = {
    "cnndm_13368_lengths.csv": "output_length",
    "openorca_24576_lengths.csv": "output_length",
    "openorca_generated_lengths_test06.csv": "generated_length_median",
}
AZURE, MOONCAKE = "AzureLLMInferenceTrace_conv.csv", "mooncake_conversation_head500.jsonl"
PROMPTS = "self_instruct_seed_tasks.jsonl"


def read(workload, model="llama3.1-8b"):
    return load_workload(Spec(model=str(model), workload=str(workload)))


def test_no_file_goes_untested(test_data):
    folders = [test_data / name for name in ("lengths", "traces", "prompts")]
    names = {path.name for folder in folders for path in folder.iterdir()}
    assert names == {*LENGTHS, AZURE, MOONCAKE, PROMPTS}


@pytest.mark.parametrize(("name", "answers"), LENGTHS.items())
def test_length_tables(test_data, name, answers):
    path = test_data / "lengths" / name
    workload, frame = read(path), pd.read_csv(path)
    assert workload.prompt_lens.tolist() == frame.input_length.tolist()
    assert workload.output_lens.tolist() == frame[answers].tolist()
    assert workload.arrivals_s is None


@pytest.mark.parametrize(("model", "context"), [("llama3.1-8b", 131072), ("llama2-70b", 4096)])
def test_the_azure_trace_less_what_does_not_fit(test_data, model, context):
    path = test_data / "traces" / AZURE
    workload, frame = read(path, model), pd.read_csv(path, parse_dates=["TIMESTAMP"])
    fits = frame[frame.ContextTokens + frame.GeneratedTokens <= context]
    assert workload.prompt_lens.tolist() == fits.ContextTokens.tolist()
    assert workload.output_lens.tolist() == fits.GeneratedTokens.tolist()
    seconds = (fits.TIMESTAMP - fits.TIMESTAMP.min()).dt.total_seconds()
    np.testing.assert_allclose(workload.arrivals_s, seconds, rtol=0, atol=2e-6)
    told = any(f"Left out {len(frame) - len(fits):,} of 19,366" in n for n in workload.notes)
    assert told == (context == 4096)


def test_the_mooncake_trace_is_in_milliseconds(test_data):
    path = test_data / "traces" / MOONCAKE
    workload, rows = read(path), [json.loads(line) for line in path.read_bytes().splitlines()]
    assert workload.prompt_lens.tolist() == [row["input_length"] for row in rows]
    assert workload.output_lens.tolist() == [row["output_length"] for row in rows]
    # Its clock ticks every 3 s, and the requests of one tick are spread over it.
    stamps_s = np.array([row["timestamp"] / 1000 for row in rows])
    delays_s = workload.arrivals_s - stamps_s
    assert -0.1 < delays_s.min() < 0.1 and 2.8 < delays_s.max() < 3
    assert len(set(workload.arrivals_s)) == len(rows)


def test_self_instruct_joins_instruction_and_input(test_data, smol_model):
    path = test_data / "prompts" / PROMPTS
    workload, tokenizer = read(path, smol_model), Tokenizer(smol_model)
    tasks = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len(workload) == 175
    for task, prompt, reference in zip(tasks, workload.prompts, workload.references, strict=True):
        (instance,) = task["instances"]
        words = f"{task['instruction'].strip()}\n\n{instance['input'].strip()}".strip()
        assert tokenizer.decode(prompt, skip_special_tokens=False).endswith(
            f"<|im_start|>user\n{words}<|im_end|>\n<|im_start|>assistant\n"
        )
        assert reference == instance["output"].strip()


def test_the_quantile_tables_are_derived_from_the_data(test_data):
    assert derive(test_data) == QUANTILES_FILE.read_text()


@pytest.mark.parametrize("name", ["openorca", "cnndm"])
def test_built_in_prompt_lengths_follow_the_real_ones(test_data, name):
    real = pd.read_csv(next(test_data.glob(f"lengths/{name}_[0-9]*.csv"))).input_length
    ours, levels = read(name).prompt_lens, [0, 0.1, 0.5, 0.9, 0.99, 1]
    assert ours.mean() == pytest.approx(real.mean(), rel=0.002)
    assert np.quantile(ours, levels) == pytest.approx(np.quantile(real, levels), rel=0.01)


def test_a_pickle_of_openorcas_lengths_is_official_only_if_taken_whole(test_data, load):
    lengths = pd.read_csv(test_data / "lengths/openorca_24576_lengths.csv").input_length.tolist()
    workload = load("orca.pkl", openorca_frame(lengths).to_pickle, model="llama2-70b")
    assert workload.official and not workload.ignore_eos and workload.max_output_tokens == 1024
    assert workload.prompt_lens.tolist() == lengths
    assert workload.output_lens.mean() == pytest.approx(294.45, abs=0.5)  # not the references'
    short = load("orca.pkl", lambda _: None, model="llama2-70b", max_seq_len=2000)
    assert not short.official and len(short) == sum(length + 1024 <= 2000 for length in lengths)
