"""Connections to Dynamo's HTTP server on loopback. Each carries one request at a time."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

_MAX_IDLE = 256
_RELAYED_HEADERS = (b"content-type", b"cache-control", b"allow", b"x-request-id")


class Upstream(asyncio.Protocol):
    """`status` and `headers` are those of the answer under way."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.is_complete = self.is_closed = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread = bytearray()
        self._waiter: asyncio.Future[None] | None = None
        self._write: Callable[[bytes], None] | None = None

    async def send(self, request: bytes) -> None:
        """Returns with the answer's head."""
        self.status, self.headers, self.is_complete = 0, {}, False
        self._transport.write(request)
        while not self.status:
            await self._wait()

    def take(self) -> bytes:
        """What has come of the body."""
        data = bytes(self._unread)
        self._unread.clear()
        return data

    async def read_all(self, write: Callable[[bytes], None] | None = None) -> bytes:
        """The rest of the body. `write` is handed it as it comes, all but its last part."""
        self._write = write
        while not self.is_complete:
            await self._wait()
        return self.take()

    def finish(self) -> bool:
        """Whether another request may follow. If not, closing cancels this one."""
        self._write = None
        if self.is_complete and not (self._unread or self.is_closed):
            return True
        self._transport.abort()
        return False

    async def _wait(self) -> None:
        if self.is_closed:
            raise ConnectionResetError("Dynamo's server closed the connection")
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed, self._parser = True, None  # the parser refers back to us
        self._wake()

    def data_received(self, data: bytes) -> None:
        assert self._parser
        self._parser.feed_data(data)
        if self.is_complete or not self._write:
            self._wake()
        elif self._unread:
            self._write(self.take())

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in _RELAYED_HEADERS:
            self.headers[name.decode().lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._unread += data

    def on_message_complete(self) -> None:
        assert self._parser
        self.is_complete = True
        if not self._parser.should_keep_alive():
            self.is_closed = True


class UpstreamPool:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[Upstream] = []

    async def take(self) -> Upstream:
        while self._idle:
            if not (upstream := self._idle.pop()).is_closed:
                return upstream
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(Upstream, "127.0.0.1", self._port))[1]

    def give_back(self, upstream: Upstream) -> None:
        upstream.is_closed |= len(self._idle) >= _MAX_IDLE
        if upstream.finish():
            self._idle.append(upstream)
