"""A relay of bytes between clients and Dynamo's HTTP server.

It does what that server cannot be set to do: refuse the options that it would drop, give a 429
its reason, send small chunks without delay, cut off a reader that has stopped, and add our metrics.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import cast

import httptools

from router.http.hold_off import HoldOff
from router.http.options import dropped_option
from router.http.responses import JSON, error_body, response
from router.http.upstream import Upstream
from splitserve.runtime.child import BackgroundTasks

_MAX_HEADER_BYTES = 2**17
_QUIET_S = 2.0
_MAX_LINGER_S = 30.0


class Gate:
    def __init__(
        self, upstream_port: int, max_body_bytes: int, metrics: Callable[[], Awaitable[bytes]]
    ) -> None:
        self.upstream_port = upstream_port
        self.max_body_bytes = max_body_bytes
        self.metrics = metrics
        self.is_open = False
        self.connections: set[Client] = set()
        self.background = BackgroundTasks()
        self.hold_off = HoldOff()

    @property
    def num_busy(self) -> int:
        return sum(connection.is_busy for connection in self.connections)

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: Client(self), sock=listener, backlog=4096)


class Client(asyncio.Protocol):
    """A client's bytes are parsed before they are passed on, so a refused request never ends."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._parser = httptools.HttpRequestParser(self)
        self._upstream: asyncio.Transport | None = None
        self._early = bytearray()  # what came before the upstream connection was made
        self._url = b""
        self._framing = b""  # the header that says where the body ends
        self._body = bytearray()
        self._last_body_bytes, self._asked_at = 0, 0.0
        self._header_bytes: int | None = 0  # None while in a body
        self._is_sending = False  # a body is announced and not yet whole
        self.is_ending = False  # nothing more is passed on, either way
        self._was_heard = False  # while ending, since the last look
        self.num_unanswered = 0

    @property
    def is_busy(self) -> bool:
        return self.num_unanswered > 0 or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._gate.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._gate.connections.discard(self)
        if self._upstream:
            self._upstream.abort()  # which cancels the request

    def data_received(self, data: bytes) -> None:
        if self.is_ending:
            self._was_heard = True
            return
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._is_sending = False
            self._refuse(400, f"this is not HTTP/1.1: {error}")
        if self._header_bytes is not None and self._url:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES + self._gate.max_body_bytes:
                self._refuse(431, "the headers are too long")
        if self.is_ending:
            return
        if self._upstream:
            self._upstream.write(data)
        else:
            if not self._early:
                self._gate.background.start(self._connect())
            self._early += data

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client offers HTTP/2 so. The server declines, but the parser has skipped
                # the body, which a fresh one therefore reads as that of a plain request.
                self._parser = httptools.HttpRequestParser(self)
                data = b"POST / HTTP/1.1\r\n" + self._framing + b"\r\n" + data[upgrade.args[0] :]
                self.num_unanswered -= 1

    def on_message_begin(self) -> None:
        self._framing = b""

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._framing, self._is_sending = b"%s: %s\r\n" % (name, value), True
        if name.lower() == b"content-length" and value.strip().isdigit():
            self._check_size(int(value))

    def on_headers_complete(self) -> None:
        path, self._url, self._header_bytes = self._url.partition(b"?")[0], b"", None
        is_get = self._parser.get_method() == b"GET"
        self.num_unanswered += 1
        if is_get and path == b"/metrics":
            self.is_ending = True
            self._gate.background.start(self._send_metrics())
        elif not self._gate.is_open and is_get and path == b"/v1/models":
            self._answer(200, JSON, b'{"object":"list","data":[]}')
        elif not self._gate.is_open:
            self._refuse(503, "the deployment is starting or stopping")

    def on_body(self, data: bytes) -> None:
        self._body += data
        self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        body, self._body, self._header_bytes = bytes(self._body), bytearray(), 0
        self._is_sending = False
        if body and (reason := dropped_option(body)):
            self._refuse(400, reason)
        elif body and not self.is_ending:
            self._last_body_bytes, self._asked_at = len(body), time.monotonic()
            if reason := self._gate.hold_off.refusal(self._asked_at, len(body)):
                self._refuse(429, reason)

    def note_answer(self, status: int) -> None:
        self.num_unanswered -= 1
        if status == HTTPStatus.OK:
            self._gate.hold_off.end(time.monotonic())

    def note_overload(self, message: str) -> None:
        self._gate.hold_off.begin(time.monotonic(), self._asked_at, self._last_body_bytes, message)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._gate.max_body_bytes):
            self._refuse(413, f"the request is over the limit of {limit // 2**20} MiB")

    async def _connect(self) -> None:
        try:
            upstream, _ = await asyncio.get_running_loop().create_connection(
                lambda: Upstream(self), "127.0.0.1", self._gate.upstream_port
            )
        except OSError as error:
            self._refuse(503, f"the frontend is not answering: {error.strerror}")
            return
        if self.is_ending or self.transport.is_closing():
            upstream.abort()
        else:
            self._upstream = upstream
            upstream.write(bytes(self._early))
            self._early.clear()

    async def _send_metrics(self) -> None:
        self._write(200, "text/plain; version=0.0.4; charset=utf-8", await self._gate.metrics())

    def _refuse(self, status: int, message: str) -> None:
        self._answer(status, JSON, error_body(status, message))

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        if not self.is_ending:
            self._write(status, content_type, body)

    def _write(self, status: int, content_type: str, body: bytes) -> None:
        if not self.transport.is_closing():
            retry = "retry-after: 1\r\n" if status == HTTPStatus.TOO_MANY_REQUESTS else ""
            self.transport.write(response(status, content_type, body, f"{retry}connection: close"))
        self.hang_up()

    def hang_up(self) -> None:
        """End the connection in such a way that the client can read what was written to it.

        Closing resets a client that is still sending, and some take even a half-close for a failed
        upload. So the rest of its request is read and thrown away.
        """
        self.is_ending, self.num_unanswered = True, 0
        if self._upstream:
            self._upstream.abort()
        if self.transport.is_closing():
            return
        if not self._is_sending:
            self.transport.write_eof()
        self._was_heard = True
        self._close_once_quiet(time.monotonic() + _MAX_LINGER_S)

    def _close_once_quiet(self, at_latest: float) -> None:
        if self._was_heard and time.monotonic() < at_latest:
            self._was_heard = False
            asyncio.get_running_loop().call_later(_QUIET_S, self._close_once_quiet, at_latest)
        else:
            self.transport.close()
