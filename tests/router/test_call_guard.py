"""No application gets a tool call that the model did not write, whatever the format and the cut."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import openai
import pytest

from splitserve.config.deployment import Network
from splitserve.parsers import JSON_PARSERS, NEEDS_VERSION_2
from splitserve.runtime.dynamo_settings import dynamo_environment
from tests.serving.application import answer_of, format_of, user

ARGUMENTS = '{"path": "/a/b", "n": 25}'
FUNCTION = {
    "name": "rm",
    "parameters": {"properties": {"path": {"type": "string"}, "n": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = f'{{"name": "rm", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
XML = (
    "<tool_call>\n<function=rm>\n<parameter=path>\n/a/b\n</parameter>\n"
    "<parameter=n>\n25\n</parameter>\n</function>\n</tool_call>"
)
# Two calls in each format that can make one up, and in one that cannot.
ANSWERS = {
    "hermes": f"{HERMES}\n{HERMES}",
    "qwen25": f"{HERMES}\n{HERMES}",
    "default": f"<TOOLCALL>[{CALL}, {CALL}]</TOOLCALL>",
    "jamba": f"<tool_calls>[{CALL}, {CALL}]</tool_calls>",
    "llama3_json": f"<|python_tag|>{CALL}; {CALL}",
    "mistral": f"[{CALL}, {CALL}]",
    "nemotron_deci": f"<TOOLCALL>[{CALL}, {CALL}]</TOOLCALL>",
    "phi4": f"functools[{CALL}, {CALL}]",
    "qwen3_coder": f"{XML}\n{XML}",
    "pythonic": '[rm(path="/a/b", n=25), rm(path="/a/b", n=25)]',
}
WHOLE = ("rm", json.loads(ARGUMENTS))


@pytest.fixture(scope="module")
def clients(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("scripted") / "model")
    template = "{% if tools %}{% endif %}{% for m in messages %}{{ m['content'] }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    found = {}
    with contextlib.ExitStack() as stack:
        for parsers in ({NEEDS_VERSION_2}, ANSWERS.keys() - {NEEDS_VERSION_2}):
            command = [sys.executable, "-m", "tests.router.scripted_server", folder, *parsers]
            settings = dynamo_environment(Network(), tmp_path_factory.mktemp("discovery"))
            settings["DYN_LOG"] = "error,request_span=off"
            if NEEDS_VERSION_2 in parsers:
                settings["DYN_PARSER_VERSION"] = "2"
            server = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings)
            stack.enter_context(server)
            stack.callback(server.kill)
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            client = stack.enter_context(openai.OpenAI(base_url=url, api_key="-", max_retries=0))
            found |= dict.fromkeys(parsers, client)
        yield found


def ask(clients, parser, text, reason="stop", *, stream=False, **fields):
    asked = {"model": parser, "messages": [user(f"[[{reason}|{text}]]")], "tools": TOOLS}
    return answer_of(clients[parser], stream=stream, **asked | fields).message


def usable(calls):
    """Unfinished text as the arguments is honest: no application can act on it."""
    found = []
    for call in calls or ():
        with contextlib.suppress(ValueError):
            found.append((call.name, json.loads(call.arguments)))
    return found


def calls_in(message):
    return usable([call.function for call in message.tool_calls or ()])


def test_every_parser_that_repairs_is_tried():
    assert ANSWERS.keys() > {*JSON_PARSERS, NEEDS_VERSION_2}


@pytest.mark.parametrize("parser", ANSWERS)
def test_a_cut_call_is_never_closed_into_another(clients, parser):
    text = ANSWERS[parser]
    for stream in (False, True):
        assert calls_in(ask(clients, parser, text, stream=stream)) == [WHOLE] * 2
    for end in range(1, len(text), 1 if parser == "hermes" else 3):
        reason, stream = ("length", "stop")[end % 2], end % 4 < 2
        message = ask(clients, parser, text[:end], reason, stream=stream)
        assert all(call == WHOLE for call in calls_in(message)), text[:end]
        assert "\ufdd0" not in (message.content or "")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_a_call_too(clients, stream):
    assert not calls_in(ask(clients, "hermes", HERMES, stream=stream, stop="/b"))
    assert calls_in(ask(clients, "hermes", HERMES, stream=stream, stop="</tool_call>")) == [WHOLE]


def test_a_whole_call_before_a_cut_one_is_kept(clients):
    assert calls_in(ask(clients, "hermes", HERMES + HERMES[:-25], "length")) == [WHOLE]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "cat", "legs": 4}',
        f"I will not run {CALL} for you.",
        'Your package.json:\n{\n  "name": "shop",\n  "scripts": {"test": "jest"}\n}\nThat is all.',
        '{"name": "cat", "legs": 4, "eats": "fi',
    ],
)
def test_json_in_plain_text_stays_text(clients, text, stream):
    for fields in ({}, {"response_format": format_of({"type": "object"})}):
        message = ask(clients, "hermes", text, stream=stream, **fields)
        assert (message.content, message.tool_calls) == (text, None)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_thoughts_and_counts_are_the_models_own(clients, parser):
    text = '<think>It wants {"a": 1}.</think>Now.' + ANSWERS[parser][:-30]
    answer = clients[parser].chat.completions.create(
        model=parser, messages=[user(f"[[length|{text}]]")], tools=TOOLS
    )
    [choice] = answer.choices
    assert choice.message.reasoning_content == 'It wants {"a": 1}.'
    assert (choice.message.content.strip(), calls_in(choice.message)) == ("Now.", [WHOLE])
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("length", len(text))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_is_whole_or_unusable(clients, parser, stream):
    listed = f'[{{"name": "rm", "parameters": {ARGUMENTS}}}]'
    named = {"type": "function", "function": {"name": "rm"}}
    for text, choice in ((listed, "required"), (ARGUMENTS, named)):
        assert calls_in(ask(clients, parser, text, stream=stream, tool_choice=choice)) == [WHOLE]
        for end in range(1, len(text)):
            message = ask(clients, parser, text[:end], "length", stream=stream, tool_choice=choice)
            assert all(call == WHOLE for call in calls_in(message)), text[:end]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_no_cut_call_either(clients, stream):
    for text, expected in ((HERMES, [WHOLE]), (HERMES[:-26], [])):
        answer = clients["hermes"].responses.create(
            model="hermes",
            input=f"[[length|{text}]]",
            tools=[{"type": "function"} | FUNCTION],
            stream=stream,
        )
        output = [*answer][-1].response.output if stream else answer.output
        assert usable([item for item in output if item.type == "function_call"]) == expected
