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

from harness.mlperf.answer import Answer
from harness.mlperf.events import BrokenStream, EventParser, error_text

_MAX_EVENT_BYTES = 2**24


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
    reader = _Reader(EventParser(answer, on_first_token), loop.create_future())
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


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Reader(asyncio.Protocol):
    """Hands the response's body to an `EventParser`. The `on_` methods are httptools' callbacks."""

    def __init__(self, events: EventParser, ended: "asyncio.Future[RequestFailed | None]") -> None:
        self.ended = ended
        self._events = events
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._status = 0
        self._error_body = b""
        self._read_s = 0.0  # one time for all the events of a read, since they arrived together

    def data_received(self, data: bytes) -> None:
        if self._parser is None or self.ended.done():
            return
        self._read_s = monotonic()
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
        if self.ended.done():
            return
        if len(self._events.unread) + len(self._error_body) > _MAX_EVENT_BYTES:
            self._end(RequestFailed("the response is not a stream of events"))
        elif self._status != 200:
            self._error_body += body
        else:
            try:
                self._events.feed(body, self._read_s)
            except BrokenStream as error:
                self._end(RequestFailed(str(error)))
            if self._events.is_done:
                self.on_message_complete()

    def on_message_complete(self) -> None:
        if self.ended.done():
            return None
        if self._status not in (0, 200):
            text = error_text(self._error_body)
            return self._end(RequestFailed(f"HTTP {self._status}: {text}", self._status))
        try:
            self._events.close(self._read_s)
        except BrokenStream as error:
            return self._end(RequestFailed(str(error)))
        return self._end(None)

    def _end(self, failure: RequestFailed | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
