"""A real model gives the tokens of fp32 transformers, however it is split and routed."""

import asyncio
import functools

import openai
import pytest
from tokenizers import Tokenizer

from splitserve.config.spec import DEFAULT_MODEL
from tests.serving.cluster import cluster

TEXT = (
    "The lighthouse keeper climbed the spiral stairs every evening, trimmed the wick, and wrote "
    "the weather in a green ledger. One winter the supply boat failed to come, and he began to "
    "count his tins of soup, his matches and his candles, wondering which of them would run out "
    "first, and what he would do on the day when"
)
LENGTHS = (1, 15, 16, 17, 32, 33, 60)
NUM_TOKENS = 10


@pytest.fixture(scope="module")
def prompts(smol_model):
    ids = Tokenizer.from_file(str(smol_model / "tokenizer.json")).encode(TEXT).ids
    assert len(ids) >= max(LENGTHS)
    return [ids[:length] for length in LENGTHS]


@pytest.fixture(scope="module")
def greedy_choices(smol_model):
    """Transformers' choice after each prefix. Only its greedy answer agrees at every position."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)

    @functools.cache
    def choices(tokens):
        with torch.inference_mode():
            return model(torch.tensor([tokens])).logits[0].argmax(-1).tolist()

    return choices


@pytest.mark.parametrize("router", ["splitserve", "dynamo"])
@pytest.mark.parametrize("layout", ["1P+1D", "2A"])
async def test_greedy_tokens_and_the_openai_client(prompts, greedy_choices, layout, router):
    with cluster(DEFAULT_MODEL, layout, router=router, block_size=16, max_num_tokens=48) as served:
        answers = await asyncio.gather(*(served.complete(p, NUM_TOKENS) for p in prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer.ids == greedy_choices((*prompt, *answer.ids[:-1]))[-NUM_TOKENS:]
        assert served.total("transfers_done") == (len(LENGTHS) if layout == "1P+1D" else 0)
        with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
            check_openai_client(client)
        await served.clean()


def check_openai_client(client):
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
    asked = {"model": DEFAULT_MODEL, "temperature": 0}

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    whole = client.chat.completions.create(messages=messages, **asked).choices[0]
    assert "Paris" in whole.message.content and whole.finish_reason == "stop"
    stream = client.chat.completions.create(messages=messages, stream=True, **asked)
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices]
    assert "".join(pieces) == whole.message.content and len(pieces) > 3

    asked |= {"prompt": "One, two, three,", "max_tokens": 4}
    plain = client.completions.create(**asked)
    assert plain.usage.completion_tokens == 4 and plain.choices[0].finish_reason == "length"
    stream = client.completions.create(stream=True, **asked)
    assert "".join(c.choices[0].text for c in stream if c.choices) == plain.choices[0].text

    options = {"logprobs": 0, "extra_body": {"min_tokens": 3, "guided_regex": "[a-z ]+"}}
    guided = client.completions.create(**asked | options).choices[0]
    assert "," not in guided.text and len(guided.logprobs.token_logprobs) == 4

    for refused in ({"logit_bias": {"5": 1}}, {"prompt": [5] * 9000}):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(**asked | refused)
