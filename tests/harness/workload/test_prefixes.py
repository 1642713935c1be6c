import json

import numpy as np
import pandas as pd
import pytest

from harness.workload import conversations
from harness.workload.arrivals import query_rows
from harness.workload.common_prefixes import common_prefixes
from harness.workload.load import load_workload
from harness.workload.prefixes import prefix_tree
from harness.workload.tokenizer import Tokenizer
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from tests.harness.mlperf.mock_server import num_equal


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chains(prefixes, num_rows, num_passes=1):
    """For each query, its segments' ends by their ids."""
    passes, rows = np.divmod(np.arange(num_rows * num_passes), num_rows)
    offsets, ids, ends = prefixes.chains(rows, passes)
    spans = map(slice, offsets, offsets[1:])
    return [dict(zip(ids[at].tolist(), ends[at].tolist(), strict=True)) for at in spans]


def common(first, second):
    return max((end for segment, end in first.items() if segment in second), default=0)


def seen_before(workload, num_passes=1):
    """For each query, the tokens that a cache without a limit would have."""
    seen, found = {}, []
    for chain in chains(workload.prefixes, len(workload), num_passes):
        found.append(common(chain, seen))
        seen |= chain
    return found


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_gives_every_pair_its_common_prefix(seed):
    rng = np.random.default_rng(seed)
    sequences = [[0], [0]]
    for _ in range(40):
        earlier = sequences[rng.integers(len(sequences))]
        own = rng.integers(0, 3, rng.choice([0, 1, 5, 300])).tolist()
        sequences.append(earlier[: rng.integers(2 * len(earlier) + 1)] + own)
    lens = np.array([len(each) for each in sequences], np.int32)
    values = np.array([value for each in sequences for value in each])
    tree = prefix_tree(*common_prefixes(values, np.cumsum(lens) - lens, lens), is_stated=False)
    found = chains(tree, len(sequences))
    assert (tree.parents < np.arange(len(tree.parents))).all()
    for row, sequence in enumerate(sequences):
        expected = [num_equal(sequence, other) for other in sequences[:row]]
        assert [common(found[row], other) for other in found[:row]] == expected


def trace(*rows):
    return [
        {"timestamp": 1000 * row, "input_length": length, "output_length": 9, "hash_ids": ids}
        for row, (length, ids) in enumerate(rows)
    ]


TRACE = trace((1100, [0, 1, 2]), (600, [0, 3]), (1600, [0, 1, 4, 5]), (600, [0, 3]), (700, [6, 1]))


def renamed(name):
    return [row | {"hash_ids": [name(each) for each in row["hash_ids"]]} for row in TRACE]


TRACE_FORMS = {
    "a.jsonl": lines(TRACE),
    "reversed.jsonl": lines(reversed(TRACE)),
    "large.jsonl": lines(renamed(lambda each: 2**64 - 1 - each)),
    "named.jsonl": lines(renamed(lambda each: f"f{each}e")),
    "columns.json": json.dumps(pd.DataFrame(TRACE).to_dict("list")),
    "a.csv": pd.DataFrame(TRACE).to_csv(index=False),
    "spaces.csv": pd.DataFrame(TRACE).to_csv(index=False).replace(", ", " "),
    "a.parquet": pd.DataFrame(TRACE).to_parquet,
    "a.pkl": pd.DataFrame(TRACE).to_pickle,
}


@pytest.mark.parametrize("name", TRACE_FORMS)
def test_hash_ids_share_only_from_a_prompts_start(load, name):
    workload = load(name, TRACE_FORMS[name])
    assert workload.states_sharing
    assert seen_before(workload, num_passes=2) == [0, 512, 1024, 600, 0] * 2


@pytest.mark.parametrize("size", [16, 100, 1024])
def test_the_block_size_follows_from_the_lengths(load, size):
    rows = trace((3 * size, [0, 1, 2]), (2 * size + 1, [0, 1, 3]), (3 * size - 2, [0, 4, 5]))
    workload = load("a.jsonl", lines(rows))
    assert seen_before(workload) == [0, 2 * size, size]
    assert f"blocks of {size:,} tokens" in " ".join(workload.notes)


def test_a_few_rows_may_have_ids_past_their_prompt(load):
    rows = trace((1024, [0, 1, 2]), (600, [0, 1, 2, 3]), *[(1100, [0, 1, 2])] * 20)
    workload = load("a.jsonl", lines(rows))
    assert seen_before(workload)[:4] == [0, 600, 1024, 1100]
    assert "In 1 of 22 requests 'hash_ids' go on past the prompt" in " ".join(workload.notes)


def test_a_prompts_rest_without_hash_ids_is_not_shared(load):
    workload = load("a.jsonl", lines(trace((4000, [0]), (900, None), (1000, [0, 1]))))
    assert seen_before(workload) == [0, 0, 512]
    assert "In 2 of 3 requests 'hash_ids' end before the prompt" in " ".join(workload.notes)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 1, 2, 3, 4], "line 6: 'hash_ids' names 5 blocks, and a prompt of 600 tokens has 2"),
        ([0, None], "line 6: .* 'None' is no id"),
        ([0, 1.5], "line 6: .* '1.5' is no id"),
        ([[0], [1]], r"line 6: .* '\[0\]' is no id"),
        ("[0 1 ... 9]", "line 6: .* '...' is no id"),
    ],
)
def test_wrong_hash_ids_are_refused_with_the_cause_unless_ignored(load, ids, message):
    content = lines([*TRACE, TRACE[1] | {"hash_ids": ids}])
    with pytest.raises(BadInput, match=f"{message}.*--column hash_ids="):
        load("a.jsonl", content)
    assert load("a.jsonl", content, columns=("hash_ids=",)).prefixes is None


def test_the_digest_changes_with_the_sharing_and_only_with_it(load):
    def digest(rows, **keys):
        return load("a.jsonl", lines(rows), **keys).digest

    apart = [row | {"hash_ids": [100 * n, *row["hash_ids"][1:]]} for n, row in enumerate(TRACE)]
    assert digest(apart) == digest(TRACE, columns=("hash_ids=",)) != digest(TRACE)


def talk(name, num_turns):
    """A message's text has its conversation's name, and an answer has 30 bytes."""
    return [
        {"role": role, "content": f"{name}{turn}".ljust(length, ".")}
        for turn in range(num_turns)
        for role, length in (("user", 40), ("assistant", 30))
    ]


TALKS = [talk("a", 3), talk("b", 1), talk("c", 2)]
TURNS = [each[:end] for each in TALKS for end in range(1, len(each), 2)]
CONVERSATION_FORMS = {
    "openai.jsonl": lines({"messages": each} for each in TALKS),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": m["role"], "value": m["content"]} for m in each]}
            for each in TALKS
        ]
    ),
    "requests.jsonl": lines({"messages": each} for each in TURNS),
    "timed.jsonl": lines({"messages": each, "time": n} for n, each in enumerate(TURNS)),
    "answered.jsonl": lines(
        {"messages": each[:end]} for each in TALKS for end in range(2, len(each) + 1, 2)
    ),
}


@pytest.mark.parametrize("name", CONVERSATION_FORMS)
def test_a_turn_comes_after_the_last_and_shares_its_prompt_and_answer(load, tiny_model, name):
    workload, chat = load(name, CONVERSATION_FORMS[name]), Tokenizer(tiny_model).chat
    prompts = [ids.tolist() for ids in workload.prompts]
    assert sorted(prompts) == sorted(map(chat, TURNS))
    assert workload.states_sharing and query_rows(workload, 5, 7).tolist() == [*range(6), 0]
    for turn in (each for each in TURNS if len(each) > 1):
        assert seen_before(workload)[prompts.index(chat(turn))] == len(chat(turn[:-2])) + 30


def test_two_answers_to_one_question_do_not_share_the_models_answer(load, tiny_model):
    first, second = talk("a", 2), talk("a", 2)
    second[1]["content"] = "a0...but"
    rows = [{"messages": each, "time": n} for n, each in enumerate((first[:1], first, second))]
    asked = len(Tokenizer(tiny_model).chat(first[:1]))
    assert seen_before(load("a.jsonl", lines(rows))) == [0, asked + 30, asked]


def test_conversations_share_without_a_tokenizer_too(load, tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    workload = load("a.jsonl", lines([{"messages": talk("a", 2)}]), model=str(tmp_path))
    assert workload.prompts is None and seen_before(workload) == [0, 10 + 8]


def test_a_conversation_can_still_be_one_request(load):
    workload = load("a.jsonl", CONVERSATION_FORMS["openai.jsonl"], columns=("session=",))
    assert workload.references == [each[-1]["content"] for each in TALKS]
    assert not workload.states_sharing


def test_conversations_whose_turns_pass_the_limit_are_left_out(load, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_PROMPTS", 7)
    workload = load("a.jsonl", lines({"messages": talk(name, 3)} for name in "abcd"))
    assert len(workload) == 6 and "2 of 4 conversations" in workload.notes[0]


def test_real_prompts_share_their_common_tokens_and_keep_their_random_order(load):
    ids = [[7] * 40 + [row] * 9 for row in range(10, 20)]
    workload = load("a.jsonl", lines({"input_ids": each} for each in ids))
    assert seen_before(workload, num_passes=2) == [0, *[40] * 9] * 2
    assert not workload.states_sharing
    assert query_rows(workload, 0, 10).tolist() != list(range(10))


def built_in(name, **keys):
    return load_workload(Spec(model="llama2-70b", workload=name, **keys))


def test_made_up_chat_repeats_each_turns_prompt_and_answer():
    workload = built_in("Chat: system=100, document=50, user=10, answer=20, turns=3, users=6")
    assert len(workload) == 8 * 6 * 3 and set(workload.prompt_lens) == {160, 190, 220}
    expected = [100 if length == 160 else length - 10 for length in workload.prompt_lens]
    # Only the system prompt outlasts a pass.
    assert seen_before(workload, num_passes=2) == [0, *expected[1:], *expected]


def test_made_up_chat_is_seeded_and_leaves_a_pause_of_about_its_users():
    first, same, other = (built_in("chat", seed=seed) for seed in (1, 1, 2))
    assert first.digest == same.digest != other.digest
    last_seen, pauses = {}, []
    for row, chain in enumerate(chains(first.prefixes, len(first))):
        if (conversation := list(chain)[1]) in last_seen:
            pauses.append(row - last_seen[conversation])
        last_seen[conversation] = row
    assert np.median(pauses) == pytest.approx(256, rel=0.1)


def test_a_shared_prefix_is_part_of_each_longer_prompt():
    workload = built_in("50-149:5", shared_prefix=99)
    shares = [max(chain.values(), default=0) for chain in chains(workload.prefixes, 1024)]
    assert shares == [99 * (length > 99) for length in workload.prompt_lens]
    assert seen_before(workload, num_passes=2)[1024:] == shares
    assert "512 of 1,024 prompts are no longer" in workload.notes[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workload": "100:5", "shared_prefix": 100}, "part of each prompt"),
        ({"workload": "sample", "shared_prefix": 8}, "has real ones"),
        ({"workload": "chat:users=1", "shared_prefix": 8}, "says itself what its prompts share"),
        ({"workload": "chat:turn=3"}, "cannot read 'turn=3'"),
        ({"workload": "chat:turns=0-3"}, "turns must be at least 1"),
        ({"workload": "chat:system=5-9"}, "one number"),
        ({"workload": "chat:users=999999999"}, "give fewer users"),
        ({"workload": "chat:turns=99"}, "the last turn of chat:turns=99 needs"),
    ],
)
def test_sharing_that_makes_no_sense_is_refused(tiny_model, keys, message):
    with pytest.raises(BadInput, match=message):
        load_workload(Spec(model=str(tiny_model), **keys))
