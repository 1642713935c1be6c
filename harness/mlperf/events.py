"""Reads a completion's server-sent events into an `Answer`, whichever server wrote them. Pure."""

from collections.abc import Callable
from typing import Any

import msgspec

from harness.mlperf.answer import Answer, Chunk

_MAX_MESSAGE_CHARS = 300
_BROKEN_FINISHES = ("error", "abort", "cancelled", "timeout")
_TEXT_FIELDS = frozenset(
    ("content", "reasoning", "reasoning_content", "refusal", "tool_calls", "function_call")
)
# At any depth of a delta, these describe the text and are no part of it.
_LABELS = frozenset(("role", "type", "id", "format", "signature"))


class BrokenStream(Exception):
    pass


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: dict[str, Any] | None = None
    token_ids: list[int] | None = None  # vLLM, SGLang, trtllm-serve
    finish_reason: str | None = None


class _Nvext(msgspec.Struct, gc=False):
    completion_token_ids: list[int] | None = None  # Dynamo


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # SGLang
    cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cache_read_input_tokens: int | None = None  # Anthropic's name, which gateways pass on
    cache_creation_input_tokens: int | None = None


class _Timings(msgspec.Struct, gc=False):
    cache_n: int | None = None  # llama-server


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    nvext: _Nvext | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    message: Any = None  # an error without OpenAI's envelope


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode


class EventParser:
    """Takes a response's body in pieces of any size. Raises `BrokenStream`."""

    def __init__(self, answer: Answer, on_first_token: Callable[[], None]) -> None:
        self.unread = b""
        self.is_done = False
        self._answer = answer
        self._on_first_token = on_first_token
        self._data = b""  # the lines so far of an event that has several
        self._is_error = False

    def feed(self, body: bytes, at_s: float) -> None:
        *lines, self.unread = (self.unread + body).split(b"\n")
        for line in lines:
            if self.is_done:
                break
            field, _, value = line.partition(b":")
            if field == b"data" and not self._is_error:
                self._on_data(value.strip(), at_s)
            elif field in (b"data", b"error"):  # older llama-servers have a field for errors
                raise BrokenStream(f"error in the stream: {error_text(value)}")
            elif field == b"event":
                self._is_error = value.strip() == b"error"
            elif not line.strip():
                self._data = b""

    def close(self, at_s: float) -> None:
        """The response has ended. Anything short of a finished answer is a failure."""
        answer, rest = self._answer, self.unread
        self.feed(b"\n", at_s)
        if answer.finish_reason is not None:
            answer.finish()
        elif rest.strip() and not answer.chunks:
            raise BrokenStream(f"the response is not a stream of events: {error_text(rest)}")
        else:
            raise BrokenStream(f"the stream ended unfinished, after {answer.num_tokens} tokens")

    def _on_data(self, data: bytes, at_s: float) -> None:
        if data == b"[DONE]":
            self.is_done = True
            return
        # An event is read once it is whole, since not every server ends it with a blank line.
        data, self._data = self._data + data, b""
        if not data.startswith(b"{"):
            return  # a keep-alive
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if "truncated" not in str(error):
                raise BrokenStream(f"unreadable event: {error}") from error
            self._data = data
            return
        if event.error or (event.message and event.choices is None):
            raise BrokenStream(f"error in the stream: {error_text(data)}")
        if event.usage:
            _read_usage(event.usage, self._answer)
        if event.timings and self._answer.num_cached_tokens is None:
            self._answer.num_cached_tokens = event.timings.cache_n
        ids = event.nvext and event.nvext.completion_token_ids
        if event.choices or ids:
            choice = event.choices[0] if event.choices else _Choice()
            self._on_choice(choice, ids or choice.token_ids or [], at_s)

    def _on_choice(self, choice: _Choice, token_ids: list[int], at_s: float) -> None:
        answer = self._answer
        if choice.finish_reason in _BROKEN_FINISHES:
            raise BrokenStream(f"the answer finished with {choice.finish_reason!r}")
        was_finished = answer.finish_reason is not None
        answer.finish_reason = choice.finish_reason or answer.finish_reason
        text, unknown = choice.text or "", ""
        for field, value in (choice.delta or {}).items():
            if not value or field in _LABELS:
                continue
            if field not in _TEXT_FIELDS:
                unknown = unknown or _text_in(value)
            elif not text and (text := _text_in(value)):  # some send one text under two names
                answer.has_only_content &= field == "content" and isinstance(value, str)
        is_doubtful = not token_ids and (not text or text.isspace())
        if unknown and not (text or was_finished):
            text, answer.has_only_content = unknown, False
        if token_ids or text:
            kept = text if answer.keeps_content or not token_ids else ""
            chunk = Chunk(at_s, len(token_ids), len(text.encode()), kept, is_doubtful)
            answer.chunks.append(chunk)
            answer.num_ids += chunk.num_ids
            answer.num_bytes += chunk.num_bytes
            if answer.keeps_content:
                answer.token_ids += token_ids
            self._note_token(at_s)
        elif choice.finish_reason and not (was_finished or answer.num_ids):
            self._note_token(at_s)  # it may stand for an end-of-text token, which has no text
        elif answer.chunks and not was_finished:
            answer.num_empty_events += 1

    def _note_token(self, at_s: float) -> None:
        self._answer.heard_s = at_s
        if self._answer.first_token_s is None:
            self._answer.first_token_s = at_s
            self._on_first_token()


def _text_in(value: object) -> str:
    """Every string but the labels: of a list of parts, a tool call, or whatever else it is."""
    if isinstance(value, dict):
        value = [inner for field, inner in value.items() if field not in _LABELS]
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    return value if isinstance(value, str) else ""


def _read_usage(usage: _Usage, answer: Answer) -> None:
    """It may come with every chunk, as a running total or as zeros."""
    answer.num_usage_tokens = max(answer.num_usage_tokens, usage.completion_tokens or 0)
    prompt, completion = usage.prompt_tokens_details, usage.completion_tokens_details
    reasoning = (completion and completion.reasoning_tokens) or usage.reasoning_tokens
    answer.num_reasoning_tokens = reasoning or answer.num_reasoning_tokens
    cached = (
        answer.num_cached_tokens,
        prompt.cached_tokens if prompt else None,
        usage.cached_tokens,
        usage.prompt_cache_hit_tokens,
        usage.cache_read_input_tokens,
    )
    answer.num_cached_tokens = max((each for each in cached if each is not None), default=None)
    counted = usage.prompt_tokens or 0
    in_cache = (answer.num_cached_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    if 0 < counted < in_cache:  # so the count cannot include them
        counted += in_cache
    answer.num_prompt_tokens = max(answer.num_prompt_tokens, counted)


def error_text(body: bytes) -> str:
    """The message in an error body of any of the usual shapes, on one printable line."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key) or found if isinstance(found, dict) else found
    words = "".join(char if char.isprintable() else " " for char in str(found)).split()
    return " ".join(words)[:_MAX_MESSAGE_CHARS]
