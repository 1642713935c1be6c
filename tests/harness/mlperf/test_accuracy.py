import hashlib
import json
import os
import shutil

import numpy as np
import pytest
from msgspec import structs

from harness.mlperf import rouge
from harness.mlperf.accuracy_targets import OFFICIAL, check_scores
from harness.workload.tokenizer import Tokenizer
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving
from tests.harness.mlperf.test_logs import write_log

QUICK = ("--percentile", 50, "--ttft-ms", 20_000, "--tpot-ms", 5_000)
CORRUPT_TRANSFER = """
import sys

if "decode" in sys.orig_argv:
    from splitserve.runtime.transfer import KvAgent

    read = KvAgent.read

    def read_the_wrong_blocks(self, peer, local_blocks, remote_blocks, timeout_s):
        read(self, peer, local_blocks, remote_blocks[:1] * len(remote_blocks), timeout_s)

    KvAgent.read = read_the_wrong_blocks
"""


@pytest.fixture(scope="module")
def sample(tiny_model):
    return ("--model", tiny_model, "--workload", "sample", "--max-output-tokens", 40)


@pytest.fixture(scope="module")
def runs(sample, tmp_path_factory):
    """A performance and an accuracy run of a mock server, in Server and in Offline."""
    folder = tmp_path_factory.mktemp("runs")
    with serving() as mock:
        for scenario in ("server", "offline"):
            both = ("--url", mock.url, *sample, "--scenario", scenario)
            timed = ("--qps", 200, "--min-queries", 8, *QUICK)
            assert not splitserve("bench", *both, *timed, "--out", folder / scenario).code
            assert not splitserve("accuracy", *both, "--out", folder / f"{scenario}-scores").code
    return folder


def test_rouge_is_stemmed_and_by_sentence_and_lengths_count_every_answer(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    texts = [" Dogs bark. The cat runs. ", "no reference"]
    answers = {
        n: np.array(tokenizer.encode(t, add_special_tokens=False)) for n, t in enumerate(texts)
    }
    scores = rouge.score(answers, ["The cats running. Dogs bark.", None], tokenizer)
    # All five stems match, three of four pairs, and three in order unless sentences may swap.
    assert (scores.rouge1, scores.rouge2, scores.rougeL, scores.rougeLsum) == (100, 75, 60, 100)
    assert (scores.gen_num, scores.gen_len, scores.tokens_per_sample) == (2, 36, 19)


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"rouge2": 22.0131}, ["rouge2"]),
        ({"tokens_per_sample": 265.0}, ["tokens_per_sample"]),
        ({"tokens_per_sample": 323.9}, ["tokens_per_sample"]),
    ],
)
def test_the_official_gate_passes_the_reference_result_and_nothing_below_it(change, failed):
    lengths = {"gen_len": 0, "gen_num": 24576, "gen_tok_len": 0, "tokens_per_sample": 267.3}
    dell = rouge.Scores(rouge1=44.6929, rouge2=22.2906, rougeL=29.0805, rougeLsum=0, **lengths)
    official = OFFICIAL["llama2-70b"]
    checks = check_scores(structs.replace(dell, **change), official.scores, official.target)
    assert [check.name for check in checks if not check.passed] == failed


def test_a_split_equals_the_aggregated_run_and_a_corrupt_transfer_fails_the_gate(
    tiny_model, test_data, tmp_path, monkeypatch
):
    prompts = tmp_path / "prompts.jsonl"
    lines = (test_data / "prompts/self_instruct_seed_tasks.jsonl").read_text().splitlines()
    prompts.write_text("\n".join(line for line in lines if len(line) < 600))
    split = ("accuracy", "--model", tiny_model, "--workload", prompts, "--max-output-tokens", 12)
    split += ("--layout", "1P+1D", "--oversubscribe", "--json")
    sound = splitserve(*split, "--out", tmp_path / "sound")
    result = sound.document
    assert (sound.code, result["passed"], result["reference"]) == (0, True, "2A")
    assert result["same_answers"] == result["scores"]["gen_num"] > 100
    assert all(check["value"] == check["reference"] for check in result["checks"])
    assert all(result["test06"].values())

    (tmp_path / "sitecustomize.py").write_text(CORRUPT_TRANSFER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    again = ("--reference", tmp_path / "sound", "--no-test06", "--out", tmp_path / "corrupt")
    corrupt = splitserve(*split, *again)
    assert (corrupt.code, corrupt.document["passed"]) == (1, False)
    assert corrupt.document["same_answers"] < result["same_answers"] / 2


def test_an_existing_log_scores_the_same_in_either_width(runs, sample, tmp_path):
    ours = runs / "server-scores"
    entries = json.loads((ours / "accuracy/mlperf_log_accuracy.json").read_text())
    answers = [(e["qsl_idx"], np.frombuffer(bytes.fromhex(e["data"]), "<i4")) for e in entries]
    wide = write_log(tmp_path / "wide.json", answers, "<i8")
    result = splitserve("accuracy", "--log", wide, *sample, "--reference", ours, "--json").document
    assert result["passed"] and result["same_answers"] == len(entries)
    assert result["scores"] == json.loads((ours / "accuracy.json").read_text())["scores"]


def test_scores_with_no_reference_are_not_called_a_pass(runs):
    result = json.loads((runs / "server-scores/accuracy.json").read_text())
    assert result["passed"] is None and all(result["test06"].values())


def test_an_endpoint_without_token_ids_is_scored_on_its_text(sample, tmp_path):
    with serving(dialect="text-only") as mock:
        outcome = splitserve("accuracy", "--url", mock.url, *sample, "--out", tmp_path, "--json")
    result = outcome.document
    assert result["scores"]["gen_len"] == result["scores"]["gen_num"] * len(("w " * 40).strip())
    assert result["test06"] is None and "gives none" in result["notes"][-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--layout", "2A", "--workload", "9:9"), "no reference answers"),
        (("--layout", "2A", "--backend", "emulated"), "has no model"),
        ((), "say what to score"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_anything_starts(sample, tmp_path, words, message):
    outcome = splitserve("accuracy", *sample, *words, "--out", tmp_path / "out")
    assert outcome.code == 2 and message in outcome.err and not (tmp_path / "out").exists()


def submit(out, *words):
    return splitserve("submission", "--out", out, "--submitter", "Org", "--system", "box", *words)


def test_a_submission_has_mlperfs_layout_and_says_what_is_unofficial(runs, tmp_path):
    outcome = submit(tmp_path, *runs.iterdir(), "--describe", "cooling=air")
    assert outcome.code == 0 and "Server is unofficial" in outcome.out
    root = tmp_path / "closed/Org"
    system = json.loads((root / "systems/box.json").read_text())
    assert (system["cooling"], system["submitter"], len(system)) == ("air", "Org", 35)
    assert (root / "src/llama2-70b-99.9/README.md").is_file()
    for scenario in ("Server", "Offline"):
        folder = root / "results/box/llama2-70b-99.9" / scenario
        assert {str(each.relative_to(folder)) for each in folder.rglob("*.*")} == {
            *("README.md", "user.conf", "measurements.json", "accuracy/accuracy.txt"),
            *(f"performance/run_1/mlperf_log_{kind}.txt" for kind in ("summary", "detail")),
            *(f"accuracy/mlperf_log_{kind}.txt" for kind in ("summary", "detail")),
            *(f"{test}accuracy/mlperf_log_accuracy.json" for test in ("", "TEST06/")),
            "TEST06/verify_accuracy.txt",
        }
        log = "accuracy/mlperf_log_accuracy.json"
        whole = (runs / f"{scenario.lower()}-scores" / log).read_bytes()
        assert (folder / log).stat().st_size <= 10 * 1024 < len(whole)
        scores = (folder / "accuracy/accuracy.txt").read_text()
        assert scores.endswith(f"\nhash={hashlib.sha256(whole).hexdigest()}\n")


@pytest.mark.parametrize(
    ("record", "change", "message"),
    [
        ("server/performance.json", {"valid": False}, "is not valid"),
        ("server/performance.json", {"basis": "emulated"}, "only measured"),
        ("server-scores/accuracy.json", {"passed": False}, "failed its gate"),
        ("server-scores/accuracy.json", {"test06": None}, "lacks TEST06"),
        ("server-scores/accuracy.json", {"workload_digest": "0"}, "differ in workload"),
        ("server-scores/accuracy.json", {"spec": {"scenario": "offline"}}, "needs both"),
    ],
)
def test_runs_that_do_not_make_a_result_are_refused(runs, tmp_path, record, change, message):
    copy = shutil.copytree(runs, tmp_path / "runs")
    (copy / record).write_text(json.dumps(json.loads((copy / record).read_text()) | change))
    outcome = submit(tmp_path / "out", copy / "server", copy / "server-scores")
    assert outcome.code == 2 and message in outcome.err and not (tmp_path / "out").exists()


def test_a_name_that_is_not_one_folder_is_refused(runs, tmp_path):
    outcome = submit(tmp_path, *runs.iterdir(), "--system", "a/b")
    assert outcome.code == 2 and "names a folder" in outcome.err and not any(tmp_path.iterdir())
