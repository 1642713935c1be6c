"""What an agent does through the `anthropic` client, and through `openai`'s Responses client."""

import json
from typing import NamedTuple

import anthropic

from tests.serving.application import TIDE, user


class Turn(NamedTuple):
    said: list  # to add to the history, as the client returned it
    text: str
    calls: list  # of (id, name, arguments)
    ending: str
    num_prompt: int
    num_cached: int


def anthropic_beside(client):
    """A client of the same server, with the key and the connections of an `openai` one."""
    url = str(client.base_url).removesuffix("/v1/")
    return anthropic.Anthropic(
        base_url=url, api_key=client.api_key, max_retries=0, http_client=client._client
    )


class Messages:
    ENDINGS = ("tool_use", "end_turn")

    def __init__(self, client):
        self.api = anthropic_beside(client).messages

    def call(self, call_id, name, arguments):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return {"role": "assistant", "content": [block]}

    def result(self, call_id, text):
        return user([{"type": "tool_result", "tool_use_id": call_id, "content": text}])

    def count(self, model, history, functions):
        return self.api.count_tokens(**self._asked(model, history, functions)).input_tokens

    def ask(self, model, history, functions, stream, forced=None):
        asked = self._asked(model, history, functions)
        asked |= {"max_tokens": 400, "extra_body": {"temperature": 0}}
        if forced:
            asked["tool_choice"] = {"type": "tool", "name": forced}
        if stream:
            with self.api.stream(**asked) as events:
                answer = events.get_final_message()
        else:
            answer = self.api.create(**asked)
        blocks, cached = answer.content, answer.usage.cache_read_input_tokens
        return Turn(
            [{"role": "assistant", "content": blocks}],
            "".join(each.text for each in blocks if each.type == "text"),
            [(each.id, each.name, each.input) for each in blocks if each.type == "tool_use"],
            answer.stop_reason,
            answer.usage.input_tokens + cached,
            cached,
        )

    def _asked(self, model, history, functions):
        renamed = {"parameters": "input_schema"}
        tools = [{renamed.get(k, k): v for k, v in each.items()} for each in functions]
        return {"model": model, "messages": history, "tools": tools}


class Responses:
    ENDINGS = ("completed", "completed")

    def __init__(self, client):
        self.api = client.responses

    def call(self, call_id, name, arguments):
        named = {"type": "function_call", "call_id": call_id, "name": name}
        return named | {"arguments": json.dumps(arguments)}

    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def count(self, model, history, functions):
        return self.api.input_tokens.count(**self._asked(model, history, functions)).input_tokens

    def ask(self, model, history, functions, stream, forced=None):
        asked = self._asked(model, history, functions)
        asked |= {"max_output_tokens": 400, "temperature": 0}
        if forced:
            asked["tool_choice"] = {"type": "function", "name": forced}
        if stream:
            with self.api.stream(**asked) as events:
                answer = [*events][-1].response
        else:
            answer = self.api.create(**asked)
        calls = [each for each in answer.output if each.type == "function_call"]
        return Turn(
            answer.output,
            answer.output_text,
            [(each.call_id, each.name, json.loads(each.arguments)) for each in calls],
            answer.status,
            answer.usage.input_tokens,
            answer.usage.input_tokens_details.cached_tokens,
        )

    def _asked(self, model, history, functions):
        tools = [{"type": "function"} | each for each in functions]
        return {"model": model, "input": history, "tools": tools}


AGENTS = {"messages": Messages, "responses": Responses}


def check_tool_conversation(client, model, api, stream):
    """So small a model calls a tool by itself only after it has seen it done."""
    agent, history = AGENTS[api](client), []
    for pier, time in ((7, "09:05"), (4, "11:50")):
        history += [
            user(f"When is high tide at pier {pier}?"),
            agent.call(f"call-{pier}", "tide", {"pier": pier}),
            agent.result(f"call-{pier}", time),
            {"role": "assistant", "content": f"High tide is at {time}."},
        ]
    history.append(user("When is high tide at pier 2?"))
    first = agent.ask(model, history, [TIDE], stream)
    [(call_id, *call)] = first.calls
    assert call == ["tide", {"pier": 2}]
    history += [*first.said, agent.result(call_id, "14:20")]
    second = agent.ask(model, history, [TIDE], stream)
    assert "14:20" in second.text and not second.calls
    assert (first.ending, second.ending) == agent.ENDINGS
    assert first.num_prompt / 2 < second.num_cached < second.num_prompt
    assert agent.count(model, history, [TIDE]) == second.num_prompt
