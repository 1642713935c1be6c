"""No application gets a tool call that the model did not write, whatever the format and the cut."""

import contextlib
import json

import pytest

from splitserve.parsers import JSON_PARSERS, NEEDS_VERSION_2
from tests.serving import agents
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


def agents_calls(clients, api, parser, text, reason, stream, forced=None):
    """As the client's own code puts them together, which would complete a cut one."""
    asked = {"model": parser, "stream": stream, "history": [user(f"[[{reason}|{text}]]")]}
    agent = agents.AGENTS[api](clients[parser])
    return [call[1:] for call in agent.ask(**asked, functions=[FUNCTION], forced=forced).calls]


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("api", agents.AGENTS)
def test_an_agent_gets_no_cut_call_either(clients, api, parser):
    for text, forced in ((ANSWERS[parser], None), (ARGUMENTS, "rm")):
        for stream in (False, True):
            calls = agents_calls(clients, api, parser, text, "stop", stream, forced)
            assert calls == [WHOLE] * (1 if forced else 2)
        for turn, end in enumerate(range(1, len(text), 2 if forced else 9)):
            reason, stream = ("length", "stop")[turn % 3 == 2], turn % 4 > 0
            calls = agents_calls(clients, api, parser, text[:end], reason, stream, forced)
            assert all(call == WHOLE for call in calls), text[:end]
