import json

import numpy as np
import pytest

from harness.workload.load import load_workload
from harness.workload.shared_prompts import SharedPrompts
from splitserve.config.spec import Spec
from tests.harness.mlperf.mock_server import num_equal
from tests.harness.workload.test_prefixes import chains, common

VOCAB_SIZE = 2**30  # so that no two tokens are equal by chance


def assert_shares_as_planned(workload, share_answered):
    prompts, sent = SharedPrompts(workload, VOCAB_SIZE), []
    rng = np.random.default_rng(0)
    for query in range(2 * len(workload)):
        pass_number, row = divmod(query, len(workload))
        prompt, answer_ids = prompts.next(row, pass_number)
        answer = rng.integers(0, VOCAB_SIZE, workload.output_lens[row]).tolist()
        if answer_ids is not None:
            answer_ids += answer[: int(share_answered * len(answer))]
        assert len(prompt) == workload.prompt_lens[row]
        sent.append((prompt.tolist(), answer))
    planned = chains(workload.prefixes, len(workload), num_passes=2)
    for query, (prompt, _) in enumerate(sent):
        for earlier, (other, answer) in enumerate(sent[:query]):
            expected = common(planned[query], planned[earlier])
            held = len(other) + int(share_answered * len(answer))
            assert num_equal(prompt, other + answer) == min(expected, held)


@pytest.mark.parametrize("share_answered", [1, 0.5, 0])
def test_turns_share_what_is_planned_and_as_much_of_an_answer_as_has_come(share_answered):
    name = "chat:system=9,document=0-5,user=1-6,answer=1-8,turns=1-4,users=2"
    workload = load_workload(Spec(model="llama2-70b", workload=name))
    assert workload.repeats_answers
    assert_shares_as_planned(workload, share_answered)


@pytest.mark.parametrize("seed", range(3))
def test_hash_ids_share_what_is_planned(load, seed):
    rng = np.random.default_rng(seed)
    rows = (
        {"input_length": length, "output_length": 2, "hash_ids": ids[: -(-length // 16)]}
        for length, ids in zip(
            rng.integers(1, 80, 40).tolist(), rng.integers(0, 2, (40, 5)).tolist(), strict=True
        )
    )
    workload = load("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert not workload.repeats_answers
    assert_shares_as_planned(workload, 1)


def test_two_runs_share_nothing():
    workload = load_workload(Spec(model="llama2-70b", workload="20:5", shared_prefix=10))
    first, second = (SharedPrompts(workload, VOCAB_SIZE).next(0, 0)[0] for _ in range(2))
    assert (first != second).all()
