"""A relay of bytes between clients and Dynamo's HTTP server.

It does what that server cannot be set to do: refuse the options that it would drop, give a 429
its reason, send small chunks without delay, cut off a reader that has stopped, and add our metrics.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import cast

import httptools

from router.frontend.hold_off import HoldOff
from router.frontend.options import dropped_option
from router.frontend.responses import (
    JSON,
    error_body,
    overload_message,
    overload_response,
    response,
)
from splitserve.child import Background

MAX_UNSENT_BYTES = 4 * 2**20
_MAX_HEADER_BYTES = 2**17
_LINGER_S = 2.0


class Gate:
    def __init__(
        self, upstream_port: int, max_body_bytes: int, metrics: Callable[[], Awaitable[bytes]]
    ) -> None:
        self.upstream_port = upstream_port
        self.max_body_bytes = max_body_bytes
        self.metrics = metrics
        self.is_open = False
        self.connections: set[_Client] = set()
        self.background = Background()
        self.hold_off = HoldOff()

    @property
    def num_busy(self) -> int:
        return sum(connection.is_busy for connection in self.connections)

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: _Client(self), sock=listener, backlog=4096)


class _Client(asyncio.Protocol):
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
        self._is_answered_here = False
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
        if self._is_answered_here:
            return
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._refuse(400, f"this is not HTTP/1.1: {error}")
        if self._header_bytes is not None and self._url:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES + self._gate.max_body_bytes:
                self._refuse(431, "the headers are too long")
        if self._is_answered_here:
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
            self._framing = b"%s: %s\r\n" % (name, value)
        if name.lower() == b"content-length" and value.strip().isdigit():
            self._check_size(int(value))

    def on_headers_complete(self) -> None:
        path, self._url, self._header_bytes = self._url.partition(b"?")[0], b"", None
        is_get = self._parser.get_method() == b"GET"
        self.num_unanswered += 1
        if is_get and path == b"/metrics":
            self._is_answered_here = True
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
        if body and (reason := dropped_option(body)):
            self._refuse(400, reason)
        elif body and not self._is_answered_here:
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
                lambda: _Upstream(self), "127.0.0.1", self._gate.upstream_port
            )
        except OSError as error:
            self._refuse(503, f"the frontend is not answering: {error.strerror}")
            return
        if self._is_answered_here or self.transport.is_closing():
            _drop(upstream)
        else:
            self._upstream = upstream
            upstream.write(bytes(self._early))
            self._early.clear()

    async def _send_metrics(self) -> None:
        self._write(200, "text/plain; version=0.0.4; charset=utf-8", await self._gate.metrics())

    def _refuse(self, status: int, message: str) -> None:
        self._answer(status, JSON, error_body(status, message))

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        if not self._is_answered_here:
            self._is_answered_here = True
            self._write(status, content_type, body)

    def _write(self, status: int, content_type: str, body: bytes) -> None:
        self.num_unanswered = 0
        if self._upstream:
            _drop(self._upstream)
        if self.transport.is_closing():
            return
        retry = "retry-after: 1\r\n" if status == HTTPStatus.TOO_MANY_REQUESTS else ""
        self.transport.write(response(status, content_type, body, f"{retry}connection: close"))
        # Closing now would reset a client that is still sending, before it had read why.
        if status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            self.transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_S, self.transport.close)


def _drop(upstream: asyncio.Transport) -> None:
    """Cancel the request, and leave the client connected so that it can read why."""
    cast(_Upstream, upstream.get_protocol()).client = None
    upstream.abort()


class _Upstream(asyncio.Protocol):
    def __init__(self, client: _Client) -> None:
        self.client: _Client | None = client
        self._parser = httptools.HttpResponseParser(self)
        self._held = self._held_body = b""  # a 400, until it is whole
        self._is_in_message = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = transport.get_extra_info("socket")

    def data_received(self, data: bytes) -> None:
        if self.client is None or self.client.transport.is_closing():
            return
        is_held = self._held or (not self._is_in_message and data.startswith(b"HTTP/1.1 400 "))
        if is_held:
            self._held += data
        with contextlib.suppress(httptools.HttpParserError):  # only the count of answers suffers
            self._parser.feed_data(data)
        if is_held:
            if self._is_in_message:
                return
            data = self._held
            if message := overload_message(self._held_body):
                self.client.note_overload(message)
                data = overload_response(message)
            self._held = self._held_body = b""
        transport = self.client.transport
        transport.write(data)
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()
            return
        # Dynamo's server holds a small write back until its last one has been acknowledged.
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def on_message_begin(self) -> None:
        self._is_in_message = True

    def on_body(self, data: bytes) -> None:
        if self._held:
            self._held_body += data

    def on_message_complete(self) -> None:
        self._is_in_message = False
        if self.client and (status := self._parser.get_status_code()) >= 200:
            self.client.note_answer(status)

    def connection_lost(self, error: Exception | None) -> None:
        if self.client:
            self.client.transport.close()
