"""The soak's requests: prompts that share prefixes, with every option of the API."""

import random
from typing import Any, NamedTuple

from tests.serving.client import prompt_of

_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "rain": {"type": "boolean"}},
    "required": ["city", "rain"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]
_SAMPLING: tuple[dict[str, Any], ...] = (
    {"n": 3},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.7},
    {"repetition_penalty": 1.3},
    {"min_p": 0.1},
    {"cache_salt": "one tenant"},
    {"cache_salt": "another"},
)
_GUIDED: tuple[dict[str, Any], ...] = (
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": _SCHEMA}}},
    {"tools": _TOOLS, "tool_choice": "required"},
    {"tools": _TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
)
_NUM_PREFIXES = 8  # together they overflow a pool, so cached blocks are evicted


class Case(NamedTuple):
    route: str
    body: dict[str, Any]


def make_case(rng: random.Random, seed: int) -> Case:
    max_tokens = rng.choice([1, 2, 20, 40, 80])
    body = {"max_tokens": max_tokens, "temperature": rng.choice([0, 1]), "seed": seed}
    for option in _SAMPLING:
        body |= option if rng.random() < 0.12 else {}
    shared = prompt_of(100, rng.randrange(_NUM_PREFIXES))[: rng.choice([0, 16, 50, 100])]
    prompt = shared + prompt_of(rng.randint(1, 50), seed)
    wants_logprobs = rng.random() < 0.2
    if rng.random() < 0.3:
        text = "".join(chr(ord("a") + token % 26) for token in prompt)
        body |= {"messages": [{"role": "user", "content": text}]} | rng.choice([{}, *_GUIDED])
        body |= {"logprobs": True, "top_logprobs": 2} if wants_logprobs else {}
        return Case("chat/completions", body)
    body |= rng.choice([{}, {"ignore_eos": True}, {"min_tokens": max_tokens // 2}])
    body |= {"logprobs": 2} if wants_logprobs else {}
    return Case("completions", body | {"prompt": prompt})
