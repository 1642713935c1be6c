"""One streamed completion over HTTP, cheap enough that thousands share a core with the server.

Each request has a connection of its own. On a reused one, a server without TCP_NODELAY (Dynamo's
frontend is one) waits for our delayed ACK, which adds 40 ms to the first token.
"""

import asyncio
import ssl
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

import httptools
import msgspec

_MAX_EVENT_BYTES = 2**24
_MAX_MESSAGE_CHARS = 300
_BROKEN_FINISHES = ("error", "abort", "cancelled", "timeout")


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """Where completions are posted."""

    host: str  # as the URL names it
    address: str  # resolved once, so that no request waits for a name server
    port: int
    path: str
    tls: bool

    def head(self, api_key: str) -> bytes:
        """The request's header, up to the value of its length."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        lines = [f"POST {self.path} HTTP/1.1", f"Host: {host}:{self.port}", "Connection: close"]
        lines += [f"Authorization: Bearer {api_key}"] if api_key else []
        lines += ["Content-Type: application/json", "Content-Length: "]
        return "\r\n".join(lines).encode()


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_backpressure(self) -> bool:
        return self.status in (429, 503, 529)

    @property
    def is_refusal(self) -> bool:
        """The endpoint would refuse the request at any rate."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


class Answer(msgspec.Struct, gc=False):
    """Filled in as the stream arrives."""

    heard_s: float  # when the last event came, or else when the request was sent
    keeps_content: bool
    first_token_s: float | None = None
    last_token_s: float | None = None
    token_ids: list[int] = []
    texts: list[str] = []
    num_ids: int = 0
    num_chunks: int = 0
    num_usage_tokens: int | None = None
    num_prompt_tokens: int = 0  # 0 if `usage` does not say
    num_cached_tokens: int | None = None
    finish_reason: str | None = None

    @property
    def num_tokens(self) -> int:
        """By the best evidence. Chunks are a lower bound, so they never flatter the server."""
        return self.num_ids or self.num_usage_tokens or self.num_chunks


async def complete(
    target: Target,
    head: bytes,
    body: bytes,
    answer: Answer,
    on_first_token: Callable[[], None],
    linger_s: float = 1.0,
) -> None:
    """Post `body` and fill in `answer`. Anything short of a finished answer is a failure.

    The side that closes first holds its port for a minute, so the server has `linger_s` to do so.
    """
    loop = asyncio.get_running_loop()
    reader = _Reader(answer, on_first_token, loop.create_future())
    tls: dict[str, Any] = {"ssl": _tls(), "server_hostname": target.host} if target.tls else {}
    try:
        transport, _ = await loop.create_connection(
            lambda: reader, target.address, target.port, **tls
        )
    except OSError as error:
        raise RequestFailed(f"cannot connect: {error}") from error
    try:
        transport.write(b"%b%d\r\n\r\n%b" % (head, len(body), body))
        failure = await reader.ended
    except asyncio.CancelledError:
        transport.abort()
        raise
    if not linger_s:
        transport.abort()
    elif not transport.is_closing():
        loop.call_later(linger_s, transport.abort)
    if failure:
        raise failure


def error_text(body: bytes) -> str:
    """The message in an error body of any of the usual shapes, on one printable line."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key) or found if isinstance(found, dict) else found
    words = "".join(char if char.isprintable() else " " for char in str(found)).split()
    return " ".join(words)[:_MAX_MESSAGE_CHARS]


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Delta(msgspec.Struct, gc=False):
    """Of the chat route. The chunk that opens a stream has a role, and none of these."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None  # vLLM, trtllm-serve
    finish_reason: str | None = None


class _Nvext(msgspec.Struct, gc=False):
    completion_token_ids: list[int] | None = None  # Dynamo


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    nvext: _Nvext | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # older vLLM's errors have no `error` key


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _Reader(asyncio.Protocol):
    """Parses the response as server-sent events. The `on_` methods are httptools' callbacks."""

    def __init__(
        self,
        answer: Answer,
        on_first_token: Callable[[], None],
        ended: "asyncio.Future[RequestFailed | None]",
    ) -> None:
        self.ended = ended
        self._answer = answer
        self._on_first_token = on_first_token
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._status = 0
        self._unread = b""

    def data_received(self, data: bytes) -> None:
        if self._parser is None or self.ended.done():
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(RequestFailed(f"unreadable response: {error.__context__ or error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # it refers to us, and the cycle would wait for the collector
        self.on_message_complete()

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._unread += body
        if len(self._unread) > _MAX_EVENT_BYTES:
            self._end(RequestFailed("the response is not a stream of events"))
        elif self._status == 200:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if self.ended.done():
                    break
                if line.startswith(b"data:"):
                    self._on_event(line[5:].strip())
                elif line.startswith(b"error:"):  # llama-server
                    self._end(RequestFailed(f"error in the stream: {error_text(line[6:])}"))

    def on_message_complete(self) -> None:
        if self.ended.done():
            return
        if self._status not in (0, 200):
            text = error_text(self._unread)
            self._end(RequestFailed(f"HTTP {self._status}: {text}", self._status))
        elif self._answer.finish_reason is None:
            count = self._answer.num_tokens
            self._end(RequestFailed(f"the stream ended unfinished, after {count} tokens"))
        else:
            if self._answer.first_token_s is None:
                self._note_token()  # the whole answer was a hidden end-of-text token
            self._end(None)

    def _on_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return self.on_message_complete()
        if not data:
            return None
        chunk, answer = _decode_chunk(data), self._answer
        if chunk.error or (chunk.message and not chunk.choices):
            return self._end(RequestFailed(f"error in the stream: {error_text(data)}"))
        answer.heard_s = monotonic()
        if chunk.usage:
            answer.num_usage_tokens = chunk.usage.completion_tokens
            answer.num_prompt_tokens = chunk.usage.prompt_tokens or 0
            if details := chunk.usage.prompt_tokens_details:
                answer.num_cached_tokens = details.cached_tokens
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if choice.finish_reason in _BROKEN_FINISHES:
            return self._end(RequestFailed(f"the answer finished with {choice.finish_reason!r}"))
        is_finishing = bool(choice.finish_reason) and answer.finish_reason is None
        answer.finish_reason = choice.finish_reason or answer.finish_reason
        delta = choice.delta
        text = (
            (delta.content or delta.reasoning_content or delta.reasoning) if delta else choice.text
        )
        token_ids = (chunk.nvext and chunk.nvext.completion_token_ids) or choice.token_ids or ()
        if token_ids or text:
            answer.num_chunks += 1
            answer.num_ids += len(token_ids)
            if answer.keeps_content:
                answer.token_ids += token_ids
                answer.texts.append(text or "")
            self._note_token()
        elif is_finishing and not answer.num_ids:
            self._note_token()  # it may stand for an end-of-text token, which has no text
        return None

    def _note_token(self) -> None:
        answer = self._answer
        answer.last_token_s = answer.heard_s
        if answer.first_token_s is None:
            answer.first_token_s = answer.heard_s
            self._on_first_token()

    def _end(self, failure: RequestFailed | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
