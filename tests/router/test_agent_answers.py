"""Answers and errors on `/v1/messages` and `/v1/responses`, as their official clients read them."""

import json

import anthropic
import pytest
from aiohttp import web

from router.http.apis.messages_answer import MessagesAnswer
from router.http.routes import MESSAGES, RESPONSES
from splitserve.errors import CannotMove, ContextFull, Overloaded
from tests.router.gated import EVENTS, echo, post
from tests.serving.agents import anthropic_beside
from tests.serving.application import user

ASKED = {
    MESSAGES: json.dumps({"model": "m", "messages": [user("Hi")], "max_tokens": 9, "stream": True}),
    RESPONSES: json.dumps({"model": "m", "input": "Hi", "stream": True}),
}


def called(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "num_blocks", "ending"),
    [
        (f"stop|<think>Hm.</think>So.{called('f')}{called('f', a=1)}", 4, ("tool_use", None)),
        ("stop|One. Two.", 1, ("stop_sequence", "Two")),
        ("length|One.", 1, ("max_tokens", None)),
        ("stop|", 0, ("end_turn", None)),
    ],
)
def test_a_message_is_the_same_streamed_and_whole(clients, text, num_blocks, ending):
    api = anthropic_beside(clients["hermes"]).beta.messages  # which adds ?beta=true
    asked = {"model": "hermes", "messages": [user(f"[[{text}]]")], "max_tokens": 300}
    asked |= {"stop_sequences": ["Two"], "tools": [{"name": "f", "input_schema": {}}]}
    whole = api.create(**asked)
    with api.stream(**asked) as events:
        assert next(events).message.usage.input_tokens == whole.usage.input_tokens
        streamed = events.get_final_message()
    anthropic.types.Message.model_validate(whole.to_dict())
    assert len(whole.content) == num_blocks
    for answer in (whole, streamed):
        assert (answer.stop_reason, answer.stop_sequence) == ending
    blocks = [
        [block.model_dump(exclude={"id"}, exclude_none=True) for block in answer.content]
        for answer in (whole, streamed)
    ]
    assert blocks[0] == blocks[1] and whole.usage.output_tokens == streamed.usage.output_tokens


def test_a_response_has_each_kind_of_item_in_events_that_fit_openais_types(clients):
    text = f"<think>Hm.</think>So.{called('goals__get')}{called('patch', input='+a')}"
    functions = [{"type": "function", "name": "get"}]
    tools = [
        {"type": "namespace", "name": "goals", "description": "", "tools": functions},
        {"type": "custom", "name": "patch"},
    ]
    asked = {"model": "hermes", "input": f"[[stop|{text}]]", "tools": tools}
    events = [*clients["hermes"].responses.create(**asked, stream=True)]
    for number, event in enumerate(events):
        assert type(event).model_validate(event.to_dict()).sequence_number == number
    done = [each.item for each in events if each.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for thought, said, call, custom in (done, clients["hermes"].responses.create(**asked).output):
        assert (thought.content[0].text, said.content[0].text) == ("Hm.", "So.")
        assert (call.namespace, call.name, call.arguments) == ("goals", "get", "{}")
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+a")


@pytest.mark.parametrize(
    ("error", "status", "kind", "words"),
    [
        (Overloaded("ttft", "too slow"), 429, "rate_limit_error", "too slow"),
        (CannotMove("a grammar"), 503, "overloaded_error", "a grammar"),
        (
            ContextFull(99, "the request has over 9 values"),
            400,
            "invalid_request_error",
            "prompt is too long",
        ),
    ],
)
async def test_a_refusal_has_anthropics_form(gated, error, status, kind, words):
    async def refuse(request):
        return web.json_response({"message": str(error)}, status=400)

    async with gated(refuse) as (_, address), post(address, ASKED[MESSAGES], MESSAGES) as got:
        answer = await got.json()
    assert (got.status, answer["type"], answer["error"]["type"]) == (status, "error", kind)
    assert words in answer["error"]["message"]


async def test_a_wrong_x_api_key_is_an_authentication_error(gated):
    async with (
        gated(echo, "red") as (_, address),
        post(address, ASKED[MESSAGES], MESSAGES, **{"x-api-key": "blue"}) as got,
    ):
        assert (got.status, (await got.json())["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize("path", ASKED)
@pytest.mark.parametrize(
    "last", [None, b"[DONE]", b'{"error":{"message":"gone","code":503}}\n\ndata: [DONE]']
)
async def test_a_cut_stream_ends_with_that_apis_error(gated, path, last):
    async def cut(request):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        await response.write(b'data: {"id":"1","choices":[{"delta":{"content":"So"}}]}\n\n')
        if last:
            await response.write(b"data: %b\n\n" % last)
        else:
            request.transport.close()
        return response

    async with gated(cut) as (_, address), post(address, ASKED[path], path) as got:
        names = [line[7:] for line in (await got.text()).split("\n") if line.startswith("event: ")]
    if path == MESSAGES:
        assert names[-2:] == ["content_block_delta", "error"]
    else:
        assert names[-3:] == ["response.output_text.delta", "error", "response.failed"]


def test_a_refusal_that_comes_inside_a_stream_is_still_one_to_retry():
    error = {"message": str(Overloaded("ttft", "too slow")), "code": 400}
    events = MessagesAnswer("m").events(b"data: %b\n\n" % json.dumps({"error": error}).encode())
    assert events.startswith(b"event: error") and b"rate_limit_error" in events
