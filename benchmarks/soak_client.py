"""Stream a soak's request, and keep all of its answer that must be exact."""

import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.soak_cases import Case
from tests.serving.client import Refused

PATIENCE_S = 90  # then a request has hung
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_WITH_IDS = {"nvext": {"extra_fields": ["completion_token_ids"]}}  # for a single choice only


@dataclass
class Answer:
    """`parts` holds, for each choice and kind of content, what came, however it was chunked."""

    parts: dict[tuple[int, str], list[Any]] = field(default_factory=dict)
    usage: tuple[int, int] | None = None
    cached_tokens: int = field(default=0, compare=False)

    def begins(self, whole: "Answer") -> bool:
        return all(got == whole.parts.get(key, [])[: len(got)] for key, got in self.parts.items())

    def take(self, event: dict[str, Any]) -> None:
        if "error" in event:
            raise Refused(event["error"].get("code"), event["error"].get("message"))
        for choice in event["choices"]:
            delta, logprobs = choice.get("delta") or {}, choice.get("logprobs") or {}
            calls = [call["function"] for call in delta.get("tool_calls") or ()]
            parts = {
                "ids": (event.get("nvext") or {}).get("completion_token_ids"),
                "text": choice.get("text") or delta.get("content"),
                "tool names": "".join(call.get("name") or "" for call in calls),
                "tool arguments": "".join(call.get("arguments") or "" for call in calls),
                "logprobs": logprobs.get("token_logprobs") or logprobs.get("content"),
                "top logprobs": logprobs.get("top_logprobs"),
                "finish reason": choice.get("finish_reason"),
            }
            for kind, part in parts.items():
                if part:
                    self.parts.setdefault((choice["index"], kind), []).extend(part)
        if usage := event.get("usage"):
            self.usage = (usage["prompt_tokens"], usage["completion_tokens"])
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


async def ask(url: str, model: str, case: Case, answer: Answer) -> Answer:
    """`answer` fills as the stream comes."""
    body, timeout = {"model": model} | case.body | _STREAMED, aiohttp.ClientTimeout(PATIENCE_S)
    body |= {} if "n" in body else _WITH_IDS
    async with aiohttp.request("POST", f"{url}/v1/{case.route}", json=body, timeout=timeout) as got:
        if got.status != 200:
            raise Refused(got.status, await got.text())
        async for line in got.content:
            if line.strip() == b"data: [DONE]":
                return answer
            if line.startswith(b"data: "):
                answer.take(json.loads(line[6:]))
    raise Refused(0, "the stream was cut")
