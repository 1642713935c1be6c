import gzip
import json

import pandas as pd
import pytest

from harness.workload.samples import sampler
from harness.workload.tokenizer import Tokenizer
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

PAIRS = [('Où est le café, "Zoë"?', "Là; à gauche."), ("Two lines:\none, two", "<b>ok</b>")]
FRAME = pd.DataFrame(PAIRS, columns=["prompt", "reference"])
CSV = FRAME.to_csv(index=False)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chats(key="messages", role="role", content="content", names=("user", "assistant")):
    return [
        {key: [{role: name, content: text} for name, text in zip(names, pair, strict=True)]}
        for pair in PAIRS
    ]


@pytest.fixture(scope="module")
def chat(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    return lambda **turns: tokenizer.chat([{"role": r, "content": c} for r, c in turns.items()])


FORMS = {
    "plain.jsonl": FRAME.to_json(orient="records", lines=True),
    "array.json": FRAME.to_json(orient="records", indent=2, force_ascii=False),
    "edited.json": f"// Mine\n{FRAME.assign(score=1).to_json(orient='records')[:-1]},]".replace(
        ":1", ":NaN"
    ),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "misnamed.txt": FRAME.to_json(orient="records", lines=True),
    "packed.jsonl.gz": gzip.compress(lines(chats()).encode(), mtime=0),
    "openai.jsonl": lines(chats()),
    "batch.jsonl": lines({"custom_id": "a", "body": each} for each in chats()),
    "sharegpt.json": json.dumps(chats("conversations", "from", "value", ("human", "gpt"))),
    "roles.jsonl": lines(chats(names=("User.", "\uff21\uff29"))),
    "plain.csv": CSV,
    "indexed.csv": FRAME.to_csv(),
    "named.csv": FRAME.to_csv(index=False, header=["Question", "ANSWER"], sep=";"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "excel.csv": ("My prompts\n\n" + CSV + ",\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "chats.csv": pd.DataFrame(chats()).to_csv(index=False),
    "plain.parquet": FRAME.to_parquet,
    "chats.parquet": pd.DataFrame(chats()).to_parquet,
    "plain.pkl": FRAME.to_pickle,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(load, chat, name):
    workload = load(name, FORMS[name])
    assert [ids.tolist() for ids in workload.prompts] == [chat(user=text) for text, _ in PAIRS]
    assert workload.references == [reference for _, reference in PAIRS]
    assert not workload.ignore_eos


def test_plain_text_has_a_prompt_a_line(load, chat):
    workload = load("a.txt", "Hello, you; there\r\n\r\n[urgent] Why?\r\n")
    expected = [chat(user="Hello, you; there"), chat(user="[urgent] Why?")]
    assert [ids.tolist() for ids in workload.prompts] == expected
    assert workload.references is None


def test_system_and_input_join_the_instruction(load, chat):
    record = {"system": "Be brief.", "instruction": "Add.", "input": "1+1", "output": 2}
    workload = load("a.jsonl", lines([record]))
    assert workload.prompts[0].tolist() == chat(system="Be brief.", user="Add.\n\n1+1")
    assert workload.references == ["2"]


def test_an_input_that_the_prompt_holds_is_not_added_again(load, chat):
    workload = load("a.jsonl", lines([{"input": "1+1", "prompt": "Add 1+1."}]))
    assert workload.prompts[0].tolist() == chat(user="Add 1+1.")


def test_mlperfs_cnndm_file_is_sent_as_its_ids(load):
    records = [
        {"instruction": {"llama": "{input}"}, "input": "News", "tok_input": ids, "output": "Gist"}
        for ids in ([128000, 9, 8], [128000, 7])
    ]
    workload = load("cnn_eval.json", json.dumps(records, indent=4), model="llama3.1-8b")
    first, second = map(sampler(workload, Spec(), 128256), (0, 1))
    assert (first.token_ids, first.max_tokens) == ([128000, 9, 8], 128)
    assert workload.references[0] == "Gist"
    assert second.token_ids == [128000, 7] and not second.ignore_eos
    with pytest.raises(BadInput, match="tokenized for another model"):
        sampler(workload, Spec(), 32000)


def test_a_flag_names_other_columns(load, chat):
    content = "frage,text,antwort\nWie?,no,So.\n"
    workload = load("a.csv", content, columns=("prompt=Frage", "reference=antwort"))
    assert (workload.prompts[0].tolist(), workload.references) == (chat(user="Wie?"), ["So."])


def test_given_answer_lengths_are_forced(load):
    workload = load("a.jsonl", lines({"prompt": "Hi", "output_tokens": n} for n in (5, 9000, 9)))
    samples = map(sampler(workload, Spec(), 320), (0, 1))
    assert [(each.max_tokens, each.ignore_eos) for each in samples] == [(5, True), (9, True)]
    assert workload.max_output_tokens == 9


def test_prompts_that_cannot_be_sent_are_left_out_with_a_note(load, chat):
    prompts = ["Hi", "x" * 5000, "y" * 500_000, [], [{"role": "assistant", "content": "Hello"}]]
    workload = load("a.jsonl", lines({"prompt": each} for each in prompts))
    assert [ids.tolist() for ids in workload.prompts] == [chat(user="Hi")]
    empty, too_long = (note for note in workload.notes if note.startswith("Left out 2 of 5"))
    assert empty.endswith("no prompt or no answer; the first is line 4.")
    assert too_long.endswith("context of 4,096 tokens; the first is line 2.")


def test_a_model_without_a_tokenizer_can_still_be_planned(load, tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    workload = load("a.txt", "x" * 400, model=str(tmp_path))
    assert workload.prompt_lens.tolist() == [100] and workload.prompts is None
    assert "a token is taken to be 4 characters" in workload.notes[0]


def test_the_chat_template_agrees_with_transformers(smol_model):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(smol_model)
    for record in chats():
        messages = [*record["messages"], {"role": "user", "content": " And 世界?"}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert Tokenizer(smol_model).chat(messages) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}', "line 2, column 12 is not"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"id": 1}\n', "line 3: 'prompt' is empty"),
        ("a.jsonl", '{"frage": "a"}\n{"frage": "b"}\n', "among 'frage': name one with --column"),
        ("a.jsonl", lines(chats(names=("Ann", "Bob"))), "line 1: .* role 'Ann' is none of"),
        ("a.json", '[{"prompt": "a",\n}]', "line 2, .* a comma follows the last item"),
        ("a.json", '[{"prompt": "a"}\n]]', "line 2, column 1 is not JSON"),
        ("a.txt", "Hello there\n".encode("utf-16-le"), "save text as UTF-8"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "line 2: a quote is not closed"),
        ("a.csv", 'prompt,answer\n"a\nb",c\n\n"d"e,f\n', "line 5: a quote is not closed"),
        ("a.csv", 'prompt,answer\n"a\nb",c\n\n,f\n', "line 5: 'prompt' is empty"),
        ("a.csv", "prompt,answer\nYes, you,b\n", "line 2 has 3 cells and the header has 2"),
        (
            "a.csv",
            "prompt\n请介绍一下北京的历史\n".encode("gbk"),
            "line 2: .* save the file as UTF-8",
        ),
        ("a.csv", "input,output\n10,20\n", "--column prompt_tokens=input"),
        ("a.txt", "x" * 5000, "no request fits: the shortest, line 1, needs"),
        ("a.xlsx", b"PK\x03\x04....", "save it as CSV"),
        ("a.jsonl.gz", FORMS["packed.jsonl.gz"][:-20], "damaged gzip"),
        ("a.parquet", b"PAR1 and no more", "damaged Parquet"),
        ("a.txt", "\n\n", "no requests"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_is_refused_with_the_line_and_the_cause(load, name, content, message):
    with pytest.raises(BadInput, match=message):
        load(name, content)


def batch_file(*limits):
    return lines(
        {"body": {"messages": [{"role": "user", "content": "Hi"}]} | each} for each in limits
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [8, 900, 256, 12]),
        ({"ignore_eos": True}, [8, 900, 256, 12]),
        ({"max_output_tokens": 100}, [8, 100, 100, 12]),
        ({"columns": ("max_tokens=",)}, [256, 900, 256, 12]),
    ],
)
def test_each_request_keeps_its_own_limit_under_either_name(load, keys, expected):
    content = batch_file(
        {"max_tokens": 8},
        {"max_completion_tokens": 900},
        {"max_tokens": None},
        {"max_tokens": 50, "max_completion_tokens": 12},
    )
    workload = load("a.jsonl", content, **keys)
    samples = map(sampler(workload, Spec(), 1000), range(len(workload)))
    assert [sample.max_tokens for sample in samples] == expected
    assert workload.output_lens.tolist() == expected


def test_a_limit_beside_a_list_of_prompts_is_no_column(load):
    assert len(load("a.json", json.dumps({"prompts": ["Hi", "Ho"], "max_tokens": 5}))) == 2


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_turn_that_only_calls_a_tool_is_read(load, tiny_model, content):
    def conversation(content):
        call = {"id": "1", "function": {"name": "tides", "arguments": '{"place": "pier"}'}}
        calling = {"role": "assistant", "tool_calls": [call], **content}
        answer = {"role": "tool", "tool_call_id": "1", "content": "14:20"}
        return [{"role": "user", "content": "When?"}, calling, answer]

    [prompt] = load("a.jsonl", lines([{"messages": conversation(content)}])).prompts
    assert prompt.tolist() == Tokenizer(tiny_model).chat(conversation({"content": ""}))
