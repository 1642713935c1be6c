"""What the model is shown of tools, and what holds its calls to their schemas."""

import contextlib
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from router.gate_note import apply_gate_note
from router.http.prompt_format import PromptFormat
from router.http.request_body import read_json, rewrite
from router.http.routes import CHAT, COMPLETIONS
from splitserve.engine.grammar import GrammarChecker, GrammarCompiler
from splitserve.errors import BadInput
from splitserve.parsers import Parsers
from tests.serving.application import PIER, TIDE, TOOLS, format_of, user

WIND = {"type": "function", "function": {"name": "wind"}}
STRICT = {"type": "function", "function": TIDE | {"strict": True}}
CALL = {"name": "tide", "arguments": '{"pier": 2}'}


@pytest.fixture(scope="module")
def plain(tiny_model):
    """Its template knows nothing of tools."""
    return PromptFormat(tiny_model, Parsers("hermes"))


def rewritten(prompts, path=CHAT, /, **fields):
    return json.loads(rewrite(path, read_json(json.dumps(fields).encode()), prompts))


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    "turn",
    [
        [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "14:20"}]},
        ],
        [
            {"role": "assistant", "content": None, "function_call": CALL, "tool_calls": None},
            {"role": "function", "name": "tide", "content": "14:20"},
        ],
    ],
)
def test_a_template_without_tools_gets_them_as_text(plain, turn):
    messages = (rewritten(plain, messages=[user("When?"), *turn], tools=TOOLS))["messages"]
    assert json.dumps(TIDE) in messages[0]["content"] and messages[0]["content"].endswith("When?")
    assert messages[1:] == [
        {"role": "assistant", "content": call_text("tide", '{"pier": 2}')},
        user("<tool_response>\n14:20\n</tool_response>"),
    ]


def test_only_the_allowed_tools_are_offered(plain):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WIND]}}
    request = rewritten(plain, tools=[*TOOLS, WIND], tool_choice=choice)
    assert request["tools"] == [WIND] and request["tool_choice"] == "required"
    with pytest.raises(BadInput, match="allowed_tools"):
        rewritten(plain, tools=TOOLS, tool_choice=choice)


def test_what_another_format_cannot_enforce_is_refused(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with pytest.raises(BadInput, match="shows no tools in the format of mistral"):
        rewritten(PromptFormat(folder, Parsers("mistral")), tools=TOOLS)
    (folder / "chat_template.jinja").write_text("{{ tools }}")
    prompts = PromptFormat(folder, Parsers("mistral"))
    asked = {"messages": [user("When?")], "tools": TOOLS}
    assert (rewritten(prompts, **asked)).items() >= asked.items()
    for fields in ({"tools": [STRICT]}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(BadInput, match="neither response_format nor a strict tool"):
            rewritten(prompts, **asked | fields)


@pytest.mark.parametrize(
    ("schema", "text", "is_allowed"),
    [
        (None, "No <b>call</b>.", True),
        (
            None,
            "<think>So</think>" + call_text("tide", '{"pier": 2}') + "\n" + call_text("wind", "{}"),
            True,
        ),
        (None, call_text("tide", '{"pier": 0}'), False),
        (None, call_text("rain", "{}"), False),
        (PIER, '{"pier": 3}', True),
        (PIER, call_text("wind", '{"any": 1}'), True),
        (PIER, "No call.", False),
    ],
)
async def test_strict_tools_and_a_format_are_enforced(plain, tagged, schema, text, is_allowed):
    tokenizer, compiler = tagged
    request = rewritten(plain, tools=[STRICT, WIND], response_format=schema and format_of(schema))
    body = {"sampling_options": {}, "stop_conditions": request} | request["nvext"]
    apply_gate_note(body)
    grammar = await compiler.compile(body["sampling_options"]["guided_decoding"], frozenset([2]))
    ids = [*tokenizer.encode(text).ids, 2]
    steps = (grammar.allowed_after(ids[:place][-1:])[token] for place, token in enumerate(ids))
    assert all(steps) == is_allowed and not grammar.failure


@pytest.fixture(scope="module")
def tagged(tiny_model, tmp_path_factory):
    """Its tags are single tokens, as Qwen's are."""
    folder = tmp_path_factory.mktemp("tagged")
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    tags = ("<tool_call>", "</tool_call>", "<think>", "</think>")
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer, GrammarCompiler(folder, tokenizer.get_vocab_size() + 3)


KEYS = """messages role content type text tools function name arguments tool_calls tool_choice
    allowed_tools mode strict parameters response_format json_schema schema nvext annotations n
    presence_penalty max_tokens function_call stream_options prompt stop user tool auto"""
WORDS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    WORDS | st.sampled_from([None, True, 0, 2, 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(st.dictionaries(WORDS, VALUES), st.lists(st.dictionaries(WORDS, VALUES), max_size=3))
def test_any_json_is_passed_on_or_refused(plain, fields, messages):
    for path in (CHAT, COMPLETIONS):
        with contextlib.suppress(BadInput):
            asked = {"messages": messages, "tools": [STRICT]} | fields
            assert isinstance(rewritten(plain, path, **asked), dict)


async def test_hundreds_of_described_tools_fit_the_limit_and_more_bytes_do_not(plain):
    functions = [TIDE | {"name": f"t{n}", "strict": True} for n in range(400)]
    functions = [each | {"parameters": PIER | {"description": "x" * 2000}} for each in functions]
    request = rewritten(plain, tools=[{"function": each} for each in functions])
    body = {"sampling_options": {}, "stop_conditions": request} | request["nvext"]
    apply_gate_note(body)
    await GrammarChecker().check(body["sampling_options"]["guided_decoding"])
    with pytest.raises(BadInput, match="over the limit of 1,048,576 bytes"):
        await GrammarChecker().check({"json": {"description": "x" * 2**20}})


async def test_a_long_fixed_text_is_not_worked_out_in_advance_and_choices_share_limits(tagged):
    tokenizer, compiler = tagged
    ends, [letter] = frozenset([2]), tokenizer.encode("a").ids
    grammar = await compiler.compile({"regex": "a{100000000}"}, ends, 32)
    assert grammar.allowed_after([]).nonzero()[0].tolist() == [letter] and not grammar.failure
    large = {"json": {"description": "x" * 100_000}}
    await compiler.compile(large, ends, 40)
    with pytest.raises(BadInput, match="`n` times its size"):
        await compiler.compile(large, ends, 50)
