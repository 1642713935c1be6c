"""The gate's connection to Dynamo's HTTP server, which carries answers back to one client."""

import asyncio
import contextlib
import os
import socket
from typing import Protocol

import httptools

from router.http.responses import overload_message, overload_response

MAX_UNSENT_BYTES = 4 * 2**20
# The server can give these without reading the body. It then closes, and does not say so.
_EARLY_REFUSALS = (b"HTTP/1.1 404 ", b"HTTP/1.1 405 ", b"HTTP/1.1 415 ")


class Downstream(Protocol):
    """The client's connection, to which the answers go."""

    transport: asyncio.Transport
    is_ending: bool

    def note_answer(self, status: int) -> None: ...

    def note_overload(self, message: str) -> None: ...

    def hang_up(self) -> None: ...


class Upstream(asyncio.Protocol):
    def __init__(self, client: Downstream) -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)
        self._held = self._held_body = b""  # a 400, until it is whole
        self._is_in_message = self._is_last_message = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = transport.get_extra_info("socket")

    def data_received(self, data: bytes) -> None:
        if self._client.is_ending or self._client.transport.is_closing():
            return
        if not self._is_in_message and data.startswith(_EARLY_REFUSALS):
            data = data.replace(b"\r\n", b"\r\nconnection: close\r\n", 1)
            self._is_last_message = True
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
                self._client.note_overload(message)
                data = overload_response(message)
            self._held = self._held_body = b""
        transport = self._client.transport
        transport.write(data)
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()
        elif self._is_last_message and not self._is_in_message:
            self._client.hang_up()
        else:  # Dynamo's server holds a small write back until its last one has been acknowledged
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def on_message_begin(self) -> None:
        self._is_in_message = True

    def on_body(self, data: bytes) -> None:
        if self._held:
            self._held_body += data

    def on_message_complete(self) -> None:
        self._is_in_message = False
        if (status := self._parser.get_status_code()) >= 200:
            self._client.note_answer(status)

    def connection_lost(self, error: Exception | None) -> None:
        if error:  # a write that fails ends the reading too, with an early refusal still unread
            with contextlib.suppress(OSError):
                self.data_received(os.read(self._socket.fileno(), 2**16))
        if not self._client.is_ending:
            self._client.hang_up()
