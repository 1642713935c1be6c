"""Dynamo's requests and chunks: what they mean, and which requests we refuse."""

import secrets
from array import array
from typing import Any

import msgspec
import numpy as np

from splitserve.errors import BadInput, ContextFull

BYPASS = "x-bypass-remote-prefill"
# The value at which an option changes nothing.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "min_p": 0,
    "use_beam_search": False,
}
OPTIONS_WITHOUT_LOGITS = ("temperature", "top_k", "top_p", "seed", "min_tokens")
ALL_OPTIONS = (
    *OPTIONS_WITHOUT_LOGITS,
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_p",
    "logprobs",
    "guided_decoding",
)
_FRONTENDS_OWN = "include_stop_str_in_output"
_PUBLIC_NAMES = {
    "guided_decoding": "guided decoding (response_format, a forced tool_choice, strict, guided_*)",
    "prompt_logprobs": "echo or prompt_logprobs",
}


class StopConditions(msgspec.Struct, frozen=True):
    max_tokens: int | None = None
    min_tokens: int | None = None
    max_thinking_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    stop_token_ids_hidden: list[int] | None = None


class PrefillOptions(msgspec.Struct, frozen=True):
    """From our router to our prefill worker, under a key that no client can set."""

    lease_id: str | None  # None when the request ends with its first token


class Request(msgspec.Struct, frozen=True):
    token_ids: list[int] | bytes  # see `token_view`
    stop_conditions: StopConditions = StopConditions()
    sampling_options: dict[str, Any] = {}
    output_options: dict[str, Any] = {}
    eos_token_ids: list[int] = []
    num_answered: int = 0  # of the last `token_ids`: an answer that was begun elsewhere
    num_choices: int = 1  # of the client's request, of which this is one
    extra_args: dict[str, Any] | None = None
    prefill_result: dict[str, Any] | None = None
    prompt_embeds: Any = None
    multi_modal_data: Any = None
    routing: dict[str, Any] | None = None
    splitserve: PrefillOptions | None = None

    @property
    def cache_salt(self) -> str | None:
        """Requests share cached prefixes only with those of the same salt."""
        nvext = (self.extra_args or {}).get("nvext") or {}
        return (self.routing or {}).get("cache_salt") or nvext.get("cache_salt") or None

    @property
    def stop_ids(self) -> frozenset[int]:
        """Under `ignore_eos` the frontend has already left the end-of-sequence ids out."""
        stops = self.stop_conditions
        return frozenset((stops.stop_token_ids or []) + (stops.stop_token_ids_hidden or []))

    def max_tokens(self, max_seq_len: int) -> int:
        """How long the answer may be. Refuses a request that the engines could not hold."""
        prompt, wanted = len(token_view(self.token_ids)), self.stop_conditions.max_tokens
        if not prompt:
            raise BadInput("the prompt is empty")
        if prompt + (wanted or 1) > max_seq_len:
            excess = f"the prompt's {prompt} tokens plus {wanted or 1} for the answer are more"
            raise ContextFull(max_seq_len, excess)
        return wanted or max_seq_len - prompt

    def check_min_tokens(self, max_tokens: int) -> None:
        """Not for a worker: Dynamo's own routing asks prefill for one token, and leaves this."""
        if (least := self.stop_conditions.min_tokens) and least > max_tokens:
            raise BadInput(f"min_tokens is {least}, but the answer may have only {max_tokens}")

    def check_options(self, supported: tuple[str, ...]) -> None:
        """Refuse whatever the router or the engine would otherwise ignore."""
        given = self.sampling_options | ((self.extra_args or {}).get("sampling_options") or {})
        given |= {name: self.output_options.get(name) for name in ("logprobs", "prompt_logprobs")}
        given |= {"prompt_embeds": self.prompt_embeds, "images and audio": self.multi_modal_data}
        given["thinking_token_budget"] = self.stop_conditions.max_thinking_tokens
        if given.get("guided_decoding") and self.stop_conditions.ignore_eos:
            raise BadInput("ignore_eos is not supported with guided decoding, whose answers end")
        for name, value in given.items():
            if is_set(name, value) and name not in supported and name != _FRONTENDS_OWN:
                raise BadInput(
                    f"{public_name(name)} is not supported; "
                    f"this engine's options are {', '.join(supported)}"
                )

    def check_vocabulary(self, vocab_size: int) -> None:
        ids = np.asarray(token_view(self.token_ids))
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise BadInput(f"the prompt has a token id outside the vocabulary of {vocab_size}")
        if max(self.stop_ids.difference(self.eos_token_ids), default=0) >= vocab_size:
            raise BadInput(f"stop_token_ids has an id outside the vocabulary of {vocab_size}")


def is_set(name: str, value: object) -> bool:
    return value is not None and value != _NEUTRAL.get(name)


def public_name(option: str) -> str:
    return _PUBLIC_NAMES.get(option, option)


def token_view(token_ids: list[int] | bytes) -> "list[int] | memoryview[int]":
    """Our frontend packs a prompt as 32-bit integers, which cross into Python at no cost."""
    return memoryview(token_ids).cast("i") if isinstance(token_ids, bytes) else token_ids


def with_tokens(prompt: list[int] | bytes, more: list[int]) -> list[int] | bytes:
    return prompt + array("i", more).tobytes() if isinstance(prompt, bytes) else prompt + more


def fresh_seed() -> int:
    return secrets.randbits(31)


def read_request(body: object) -> Request:
    try:
        return msgspec.convert(body, Request)
    except msgspec.ValidationError as error:
        raise BadInput(f"malformed request: {error}") from error


def token_chunk(
    token_ids: list[int],
    finish_reason: str | None = None,
    times_ms: tuple[float, float] | None = None,
    num_cached: int = 0,
) -> dict[str, Any]:
    """`times_ms` and `num_cached` describe the prompt, and come with the token that follows it."""
    chunk: dict[str, Any] = {"token_ids": token_ids, "index": 0}
    if finish_reason is not None:
        chunk["finish_reason"] = finish_reason
    if times_ms is not None:
        chunk["engine_data"] = {"queue_ms": times_ms[0], "prefill_ms": times_ms[1]}
        chunk["cached_tokens"] = num_cached
    return chunk
