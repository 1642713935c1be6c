"""A streaming client that keeps everything that the promise of exact tokens covers."""

import json
import random
import time
from dataclasses import dataclass, field

import aiohttp

_PATIENCE = aiohttp.ClientTimeout(total=90)


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


@dataclass
class Completion:
    ids: list = field(default_factory=list)
    text: str = ""
    finish_reasons: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # the sampled token's, then its alternatives
    other_texts: dict = field(default_factory=dict)  # of the choices after the first, by index
    usage: tuple | None = None
    stages: dict | None = field(default=None, compare=False)
    began: float = field(default_factory=time.monotonic, compare=False, repr=False)
    times: list = field(default_factory=list, compare=False, repr=False)  # one for each of `ids`


def prompt_of(length, seed=0, vocab_size=320):
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(3, vocab_size) for _ in range(length)]


async def complete(url, model, prompt, max_tokens, *, into=None, session=None, **options):
    """Greedy and deaf to EOS, unless told otherwise. `into` fills as the tokens come."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "nvext": {"extra_fields": ["completion_token_ids", "engine_data"]},
    } | options
    if options.get("n", 1) > 1:  # Dynamo gives these for one choice only
        body["nvext"] = options.get("nvext")
    completion = Completion() if into is None else into
    request = (session or aiohttp).request
    async with request("POST", f"{url}/v1/completions", json=body, timeout=_PATIENCE) as got:
        if got.status != 200:
            raise Refused(got.status, await got.text())
        async for line in got.content:
            if line.strip() == b"data: [DONE]":
                await got.content.read()  # so that a session can use the connection again
                return completion
            if line.startswith(b"data: "):
                _take(json.loads(line[6:]), completion)
    raise Refused(0, "the stream was cut")


def _take(event, completion):
    if "error" in event:
        raise Refused(event["error"].get("code"), event["error"].get("message"))
    extra = event.get("nvext") or {}
    ids = extra.get("completion_token_ids") or []
    completion.ids += ids
    completion.times += [time.monotonic()] * len(ids)
    completion.stages = extra.get("engine_data") or completion.stages
    for choice in event["choices"]:
        if index := choice["index"]:
            completion.other_texts[index] = completion.other_texts.get(index, "") + choice["text"]
            continue
        completion.text += choice["text"]
        if found := choice.get("logprobs"):
            completion.logprobs += zip(found["token_logprobs"], found["top_logprobs"], strict=True)
        if choice.get("finish_reason"):
            completion.finish_reasons.append(choice["finish_reason"])
    if usage := event.get("usage"):
        completion.usage = (usage["prompt_tokens"], usage["completion_tokens"])
