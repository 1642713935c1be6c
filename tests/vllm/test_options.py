"""Options that the router passes on to vLLM, across a real hand-off."""

import json

import jsonschema
import pytest

from tests.vllm.served import MODEL

ASKED = {"model": MODEL, "messages": [{"role": "user", "content": "Is the sea wet?"}]}
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}


def test_an_answer_keeps_to_a_schema(split):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    answer = split.client.chat.completions.create(
        **ASKED, response_format=form, temperature=0, max_tokens=60
    )
    jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)
    split.assert_nothing_is_held()


def test_each_token_has_its_logprob_and_the_greedy_one_is_the_best(split):
    answer = split.client.chat.completions.create(
        **ASKED, logprobs=True, top_logprobs=2, temperature=0, max_tokens=5
    )
    entries = answer.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == answer.choices[0].message.content
    for entry in entries:
        assert len(entry.top_logprobs) == 2
        assert entry.logprob == pytest.approx(max(each.logprob for each in entry.top_logprobs))
