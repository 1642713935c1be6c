import json

import numpy as np
import pytest

from harness.workload.load import load_workload
from splitserve.config.spec import Spec


def lines(*rows):
    return "".join(
        json.dumps({"input_length": 64, "output_length": 10} | row) + "\n" for row in rows
    )


@pytest.mark.parametrize(
    "later",
    [
        {"offset_s": 9, "think_s": 7},
        {"offset_s": 9},
        {"delay": 7000},
        {"think_time_ms": 7000},
    ],
)
def test_a_pause_is_stated_or_is_what_the_last_answer_leaves_of_the_gap(load, later):
    first = {"offset_s": 0, "api_s": 2}
    rows = [{"session_id": name} | row for row in (first, later) for name in "ab"]
    workload = load("a.jsonl", lines(*rows))
    sessions = workload.sessions
    assert sorted(sessions.pauses_s) == [0, 0, 7, 7] and workload.arrivals_s is None
    assert (sessions.ids[sessions.follows] == sessions.ids).all()
    assert ((sessions.follows < np.arange(4)) == (sessions.pauses_s > 0)).all()


def test_times_alone_give_pauses_less_the_quickest_pace_of_an_answer(load):
    stamps_ms = np.cumsum([0, *[200] * 5, 3200]).tolist()
    workload = load("a.jsonl", lines(*({"session_id": 1, "timestamp": ms} for ms in stamps_ms)))
    np.testing.assert_allclose(workload.sessions.pauses_s, [0] * 6 + [3], atol=1e-6)
    assert any("20 ms for each token" in note for note in workload.notes)


def test_without_pauses_or_times_there_are_no_sessions(load):
    assert load("a.jsonl", lines({"session_id": 1}, {"session_id": 1})).sessions is None
    assert load_workload(Spec(model="llama3.1-8b", workload="chat")).sessions is None


def test_the_shared_head_is_what_most_sessions_begin_with(load):
    blocks = {"a": [1, 2, 3, 4], "b": [1, 2, 5, 6], "c": [1, 7, 8, 9]}
    rows = [{"session_id": k, "delay": 1, "hash_ids": v} for k, v in blocks.items()] * 2
    assert load("a.jsonl", lines(*rows)).sessions.shared_tokens.tolist() == [32, 32, 16] * 2


def test_a_pause_makes_sessions_of_the_same_made_up_conversations():
    plain, paused = (
        load_workload(Spec(model="llama3.1-8b", workload=f"chat:users=4{more}"))
        for more in ("", ",pause=2-30")
    )
    sessions = paused.sessions
    later = sessions.follows != np.arange(len(paused))
    assert (plain.prompt_lens == paused.prompt_lens).all() and plain.digest != paused.digest
    assert (~later).sum() == 32 and sessions.ids[~later].tolist() == list(range(32))
    assert 2 <= sessions.pauses_s[later].min() < sessions.pauses_s.max() <= 30
    assert (paused.prompt_lens > paused.prompt_lens[sessions.follows])[later].all()
