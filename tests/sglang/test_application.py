"""Tools, schemas, choices and log-probabilities on 1P+1D of real SGLang workers."""

import json

import jsonschema
import openai
import pytest
import torch

from tests.deploy.served import MODEL, prose
from tests.serving import application


@pytest.fixture
def client(split):
    yield split.client
    split.assert_nothing_is_held()


def test_sampled_answers_fit_their_schema(client):
    """Prefill samples the first token, and decode's grammar must go on from it."""
    asked = {"model": MODEL, "messages": [application.user("Describe an animal.")], "n": 8}
    asked |= {"response_format": application.format_of(application.ANIMAL), "temperature": 1}
    answers = [each.message.content for each in client.chat.completions.create(**asked).choices]
    for answer in answers:
        jsonschema.validate(json.loads(answer), application.ANIMAL)
    assert len(answers) == 8 and len(set(answers)) > 2


async def test_logprobs_agree_with_transformers_at_any_temperature(split, model, tokenizer):
    prompt = prose(tokenizer, 20)
    answer = await split.complete(prompt, 8, temperature=0.5, logprobs=3)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + answer.ids[:-1]])).logits[0, -8:]
    for token, (own, top), row in zip(
        answer.ids, answer.logprobs, logits.log_softmax(-1), strict=True
    ):
        assert own == pytest.approx(row[token].item(), abs=1e-3)
        best = sorted(top.values(), reverse=True)[:3]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_a_seed_that_sglang_would_ignore_is_refused(client):
    asked = {"model": MODEL, "prompt": "one, two, three,", "max_tokens": 1, "seed": 5}
    assert client.completions.create(**asked, temperature=0).choices[0].text == " four"
    for options in ({}, {"temperature": 0.7, "stream": True}):
        with pytest.raises(openai.BadRequestError, match="seed is not supported"):
            client.completions.create(**asked, **options)


def test_penalties_and_the_least_length(client):
    application.check_penalties_and_least_length(client, MODEL)


def test_a_bad_schema_is_a_400_that_names_the_cause(client):
    application.check_bad_schemas(client, MODEL)


@pytest.mark.parametrize("name", application.TOOL_CONVERSATIONS)
def test_a_two_turn_tool_conversation(client, name):
    application.check_tool_conversation(client, MODEL, **application.TOOL_CONVERSATIONS[name])
