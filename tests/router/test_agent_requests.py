"""The chats that requests to `/v1/messages` and `/v1/responses` become, and `/tokenize`."""

import json
import shutil

import pytest

from router.gate_note import PREFIX
from router.http.errors import Refusal
from router.http.intake import Intake
from router.http.prompt_format import PromptFormat
from router.http.routes import DETOKENIZE, MESSAGES, RESPONSES, TOKENIZE
from router.http.tenants import Tenants
from splitserve.errors import BadInput
from splitserve.parsers import Parsers
from tests.serving.application import user

SCHEMA = {"type": "object"}
CACHED = {"cache_control": {"type": "ephemeral"}}
PLAIN = {MESSAGES: {"messages": [user("Hi")], "max_tokens": 9}, RESPONSES: {"input": "Hi"}}
CONVERSATION = [
    {"role": "system", "content": "Be brief.\n\nUse tools."},
    user("List it.\nIt is Monday."),
    {
        "role": "assistant",
        "content": "I will.",
        "reasoning_content": "Easy.",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"a": "é"}'}}
        ],
    },
    {"role": "tool", "content": "x\ny", "tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def prepare(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("agents") / "model")
    (folder / "chat_template.jinja").write_text("{{ tools, enable_thinking, reasoning_effort }}")
    intake = Intake("m", PromptFormat(folder, Parsers("hermes")), 4096, Tenants())

    def prepared(path, **fields):
        made = intake.prepare(path, json.dumps(PLAIN.get(path, {}) | fields).encode(), "")
        return json.loads(made if isinstance(made, bytes) else made.body)

    return prepared


def texts(kind, *given):
    return [{"type": kind, "text": text} for text in given]


def names_in(chat):
    return [tool["function"]["name"] for tool in chat["tools"]]


def test_a_request_like_claude_codes(prepare):
    """Its fields are those that version 2.1.358 sends."""
    said = [
        {"type": "thinking", "thinking": "Easy.", "signature": "unsigned"},
        {"type": "text", "text": "I will.", "citations": None},
        {"type": "tool_use", "id": "1", "name": "ls", "input": {"a": "é"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": texts("text", "x", "y")}
    system = texts("text", "x-anthropic-billing-header: cc_version=2;", "Be brief.", "Use tools.")
    chat = prepare(
        MESSAGES,
        system=[each | CACHED for each in system],
        messages=[
            user(texts("text", "List it.")),
            {"role": "system", "content": texts("text", "It is Monday.")},
            {"role": "assistant", "content": said},
            user([result | CACHED | {"is_error": False}]),
        ],
        tools=[
            {"name": "ls", "input_schema": SCHEMA},
            {"name": "later", "input_schema": SCHEMA, "defer_loading": True},
        ],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    assert (chat["messages"], names_in(chat)) == (CONVERSATION, ["ls"])
    assert (chat["thinking"], chat["reasoning_effort"]) == ({"type": "enabled"}, "high")
    assert prepare(MESSAGES, thinking={"type": "disabled"})["thinking"] == {"type": "disabled"}


def test_a_request_like_codexs(prepare):
    """Its fields are those that version 0.177.4 sends."""
    function = {"type": "function", "name": "ls", "strict": False, "parameters": SCHEMA}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    chat = prepare(
        RESPONSES,
        instructions="Be brief.",
        input=[
            {"type": "message", "role": "developer", "content": texts("input_text", "Use tools.")},
            user("List it."),
            {"role": "developer", "content": "It is Monday."},
            {"type": "reasoning", "summary": [], "content": texts("reasoning_text", "Easy.")},
            {"role": "assistant", "id": "msg_1", "content": texts("output_text", "I will.")},
            {"type": "function_call", "call_id": "1", "name": "ls", "arguments": '{"a": "é"}'},
            {"type": "function_call_output", "call_id": "1", "output": texts("input_text", *"xy")},
        ],
        tools=[
            function,
            {"type": "namespace", "name": "goals", "description": "Goals", "tools": [function]},
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "web_search", "external_web_access": False},
        ],
        reasoning={"summary": "auto"},
        store=False,
        background=False,
        include=["reasoning.encrypted_content"],
        client_metadata={"turn_id": "1"},
    )
    assert chat["messages"] == CONVERSATION
    assert names_in(chat) == ["ls", "goals__ls", "apply_patch"]
    assert "start: hunk+" in json.dumps(chat["tools"][2])


def test_a_deferred_tool_is_offered_once_it_is_named(prepare):
    tools = [
        {"name": name, "input_schema": SCHEMA, "defer_loading": name != "a"} for name in "abcd"
    ]
    found = [{"type": "tool_reference", "tool_name": "b"}]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "c"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    messages = [
        user([{"type": "tool_result", "tool_use_id": "1", "content": found}]),
        {"role": "system", "content": changes},
    ]
    assert names_in(prepare(MESSAGES, tools=tools, messages=messages)) == ["b", "c"]


def test_one_users_sessions_of_claude_code_share_a_cache(prepare):
    def salt(device, session):
        named = {"device_id": device, "account_uuid": "", "session_id": session}
        return prepare(MESSAGES, metadata={"user_id": json.dumps(named)})["nvext"]["cache_salt"]

    assert salt("a", "1") == salt("a", "2") != salt("b", "1")


@pytest.mark.parametrize("path", PLAIN)
def test_priority_and_strict_tools_reach_the_router(prepare, path):
    tool = {"type": "function", "parameters": SCHEMA}
    tool = {"input_schema": SCHEMA} if path == MESSAGES else tool
    chat = prepare(path, priority=-3, tools=[tool | {"name": "f", "strict": True}])
    note = json.loads(chat["nvext"]["annotations"][-1].removeprefix(PREFIX))
    assert note["priority"] == 3 and note["may_call"] and note["structural_tag"]


def test_a_format_is_a_chats(prepare):
    form = {"type": "json_schema", "schema": SCHEMA}
    assert (
        prepare(MESSAGES, output_config={"format": form})["response_format"]
        == prepare(RESPONSES, text={"format": form | {"name": "answer"}})["response_format"]
        == {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    )


MANY = [{"type": "function", "name": f"f{number}"} for number in range(2000)]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "image"),
        (MESSAGES, {"messages": [{"role": "assistant", "content": "So"}]}, "prefilled"),
        (MESSAGES, {"messages": "Hi"}, "messages"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_2025"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear"}]}}, "context_management"),
        (MESSAGES, {"stop_sequences": ["a" * 5000]}, "stop string"),
        (MESSAGES, {"nvext": {"backend_instance_id": 1}}, "backend_instance_id"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id"),
        (RESPONSES, {"store": True}, "store"),
        (RESPONSES, {"seed": 0}, "seed"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input_image"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"tools": MANY[:1] * 2}, "two of tools"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "tools": MANY}]}, "1,536"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n" * 999, "tools": []}]}, "128"),
        (TOKENIZE, {}, "prompt"),
        (TOKENIZE, {"messages": [], "chat_template": "x"}, "chat_template"),
        (TOKENIZE, {"prompt": "Hi", "model": "other"}, "this serves m"),
        (DETOKENIZE, {"tokens": [10**6]}, "outside the vocabulary"),
        (DETOKENIZE, {"tokens": [-1]}, "tokens"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(prepare, path, fields, named):
    with pytest.raises((BadInput, Refusal), match=named):
        prepare(path, **fields)


def test_detokenize_undoes_tokenize(prepare):
    found = prepare(TOKENIZE, prompt="Hé", return_token_strs=True)
    assert (found["count"], found["max_model_len"], found["token_strs"][0]) == (3, 4096, "H")
    assert prepare(DETOKENIZE, tokens=found["tokens"]) == {"prompt": "Hé"}
