"""What is refused or rewritten before Dynamo sees it."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, processors

from router.gate_note import PREFIX
from router.http.prompt_format import PromptFormat
from router.http.request_body import read_json, rewrite
from router.http.routes import CHAT, COMPLETIONS
from splitserve.errors import BadInput
from splitserve.parsers import Parsers

BOS = 1
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def with_bos(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("bos") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.id_to_token(BOS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return PromptFormat(folder), tokenizer


def rewritten(path, prompts, **fields):
    return json.loads(rewrite(path, read_json(json.dumps(fields).encode()), prompts))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [TOOL]}, "--tool-call-parser"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"stream_options": {"include_obfuscation": True}}, "include_obfuscation"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
        ({"nvext": {"annotations": ["splitserve:{}"]}}, "annotations"),
        ({"prediction": {"type": "content", "content": "x"}}, "prediction"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"store": True}, "store"),
        ({"service_tier": "flex"}, "service_tier"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"nvext": {"dp_rank": 0}}, "dp_rank"),
        ({"nvext": {"use_raw_prompt": True}}, "use_raw_prompt"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_what_dynamo_would_drop_is_refused_by_name(with_bos, fields, named):
    with pytest.raises(BadInput, match=named):
        rewritten(CHAT, with_bos[0], **fields)


def test_values_that_ask_for_nothing_pass(with_bos):
    fields = {"tools": [TOOL], "tool_choice": "none", "store": False, "modalities": ["text"]}
    assert rewritten(CHAT, with_bos[0], **fields) == fields


def test_text_gets_its_tokenizers_bos_once_and_nothing_else_does(with_bos, tiny_model):
    prompts, tokenizer = with_bos
    ids, bos = tokenizer.encode("One, two").ids, tokenizer.id_to_token(BOS)
    assert ids[0] == BOS
    for prompt, expected in [
        ("One, two", ids),
        (f"{bos}One, two", ids),
        (["One, two"] * 2, [ids] * 2),
        ([7, 8], [7, 8]),
    ]:
        assert (rewritten(COMPLETIONS, prompts, prompt=prompt))["prompt"] == expected
    plain = rewritten(COMPLETIONS, prompts, prompt="a", add_special_tokens=False)
    assert plain == rewritten(COMPLETIONS, PromptFormat(tiny_model), prompt="a")
    assert plain == {"prompt": "a"}


@pytest.mark.parametrize("prompt", [[5, 320], [-1], [[5], [2**40]]])
def test_a_token_id_outside_the_vocabulary_is_named(with_bos, prompt):
    with pytest.raises(BadInput, match="outside the vocabulary of 320"):
        rewritten(COMPLETIONS, with_bos[0], prompt=prompt)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [], "stop": "", "verbosity": "medium", "prompt_cache_key": "k"}, {}),
        ({"logprobs": True}, {"logprobs": True, "top_logprobs": 0}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}),
    ],
)
def test_other_spellings_become_dynamos(with_bos, fields, expected):
    assert rewritten(CHAT, with_bos[0], **fields) == expected


def test_priorities_are_ordered_as_vllm_and_dynamo_order_them(tiny_model):
    prompts = PromptFormat(tiny_model, Parsers())

    def priority(**fields):
        body = rewritten(COMPLETIONS, prompts, prompt=[5], **fields)
        assert "priority" not in body and "agent_hints" not in body["nvext"]
        note = body["nvext"]["annotations"][-1].removeprefix(PREFIX)
        return json.loads(note).get("priority", 0)

    def hinted(**hints):
        return priority(nvext={"agent_hints": hints})

    assert priority(priority=2) < priority(priority=1) < priority() < priority(priority=-1)
    assert hinted(priority=-1) < hinted() < hinted(priority=2**31 - 1) < hinted(strict_priority=1)
    for fields in ({"priority": "high"}, {"nvext": {"agent_hints": {"priority": 2**40}}}):
        with pytest.raises(BadInput, match="priority"):
            priority(**fields)
