from collections import defaultdict

import numpy as np
import pytest

from harness.workload.prefixes import NO_ROW, prefix_tree
from harness.workload.session_draws import LONGEST_PAUSE_S, SessionDraws
from harness.workload.workload import Sessions, Workload


def log_of(seed, num_sessions=12):
    """Interleaved sessions, in which some turns branch off as sub-agents do."""
    rng = np.random.default_rng(seed)
    ids = np.r_[np.arange(num_sessions), rng.integers(num_sessions, size=15 * num_sessions)]
    follows = np.arange(len(ids))
    for row in range(num_sessions, len(ids)):
        earlier = np.flatnonzero(ids[:row] == ids[row])
        follows[row] = rng.choice(earlier) if rng.random() < 0.2 else earlier[-1]
    is_first, lens = follows == np.arange(len(ids)), rng.integers(1, 500, len(ids), np.int32)
    prompt_lens = lens + 300
    for row in np.flatnonzero(~is_first):
        prompt_lens[row] += prompt_lens[follows[row]]
    return Workload(
        name="log",
        prompt_lens=prompt_lens,
        output_lens=lens,
        max_output_tokens=500,
        longest_request=10**6,
        prefixes=prefix_tree(follows, prompt_lens[follows] * ~is_first, is_stated=True),
        sessions=Sessions(
            ids=ids,
            follows=follows,
            pauses_s=rng.lognormal(2, 3, len(ids)),
            shared_tokens=100 + 100 * (ids % 2),
        ),
    )


@pytest.mark.parametrize(("seed", "num_sessions"), [(0, 1), (1, 5), (2, 40), (3, 200)])
def test_a_turn_repeats_the_one_that_it_follows_and_shares_only_a_head_with_others(
    seed, num_sessions
):
    log = log_of(seed)
    turns = SessionDraws(log, seed).turns(num_sessions, 2000)
    assert (turns.follows < np.arange(len(turns))).all()
    assert (turns.follows[turns.num_primers :] != NO_ROW).all()
    assert turns.is_last.sum() == num_sessions <= turns.num_primers
    offsets, ids, ends = turns.prefixes.chains(np.arange(len(turns)), 0 * turns.rows)
    sessions_of, known = defaultdict(set), set()
    for turn, row in enumerate(turns.rows):
        chain = slice(offsets[turn], offsets[turn + 1])
        assert (np.diff(ends[chain]) > 0).all() and log.sessions.shared_tokens[row] in ends[chain]
        found = max(
            (e for i, e in zip(ids[chain], ends[chain], strict=True) if i in known), default=0
        )
        known.update(ids[chain])
        for each in ids[chain][ends[chain] > 200]:
            sessions_of[each].add(log.sessions.ids[row])
        parent, before = log.sessions.follows[row], turns.follows[turn]
        if parent == row:
            assert found <= 200
        elif turn >= turns.num_primers:
            assert found == log.prompt_lens[parent]
            if before >= turns.num_primers:
                assert turns.rows[before] == parent
                assert turns.pauses_s[turn] == min(log.sessions.pauses_s[row], LONGEST_PAUSE_S)
    assert {len(each) for each in sessions_of.values()} == {1}


def test_turns_come_at_a_steady_rate_from_the_start():
    log = log_of(0)
    draws = SessionDraws(log, 0)
    turns = draws.turns(2000, 1000)
    sent_s = np.zeros(len(turns))
    for turn in range(turns.num_primers, len(turns)):
        before = turns.follows[turn]
        answer_s = log.output_lens[turns.rows[before]] / 100 * (before >= turns.num_primers)
        sent_s[turn] = sent_s[before] + answer_s + turns.pauses_s[turn]
    counts, _ = np.histogram(sent_s[turns.num_primers :], np.arange(0, 1600, 100))
    assert counts == pytest.approx(2000 * 100 / draws.turn_s, rel=0.05)
