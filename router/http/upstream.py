"""Connections to Dynamo's HTTP server on loopback. Each carries one request at a time."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable
from typing import cast

import httptools

_MAX_IDLE = 256
_RELAYED_HEADERS = (b"content-type", b"cache-control", b"allow", b"location", b"x-request-id")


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

    def take_events(self) -> bytes:
        """The whole server-sent events that have come."""
        events, end, rest = self._unread.rpartition(b"\n\n")
        self._unread = rest
        return bytes(events + end)

    async def read_all(self, write: Callable[[bytes], None] | None = None) -> bytes:
        """The rest of the body. `write` is handed its events as they come, all but the last."""
        self._write = write
        while not self.is_complete:
            await self._wait()
        body, self._unread = bytes(self._unread), bytearray()
        return body

    def abort(self) -> None:
        """Dynamo then cancels the request."""
        self._transport.abort()

    def finish(self) -> bool:
        """Whether another request may follow. If not, the connection is closed."""
        self._write = None
        if self.is_complete and not (self._unread or self.is_closed):
            return True
        self.abort()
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
            self._write(self.take_events())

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
    def __init__(self, port: int, tls: ssl.SSLContext | None = None) -> None:
        self._address = "127.0.0.1", port
        self._tls = tls
        self._idle: list[Upstream] = []
        self._taken: set[Upstream] = set()
        self.num_taken = 0  # with those that are still connecting

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[Upstream]:
        self.num_taken += 1
        try:
            upstream = await self._connected()
            self._taken.add(upstream)
            try:
                yield upstream
            finally:
                self._taken.remove(upstream)
                upstream.is_closed |= len(self._idle) >= _MAX_IDLE
                if upstream.finish():
                    self._idle.append(upstream)
        finally:
            self.num_taken -= 1

    async def get(self, path: str, timeout_s: float) -> bytes | None:
        """The body of a 200, or None."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(timeout_s), self.take() as upstream:
                await upstream.send(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
                body = await upstream.read_all()
                return body if upstream.status == 200 else None
        return None

    def abort_all(self) -> None:
        for upstream in self._taken:
            upstream.abort()

    async def _connected(self) -> Upstream:
        while self._idle:
            if not (upstream := self._idle.pop()).is_closed:
                return upstream
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(Upstream, *self._address, ssl=self._tls))[1]
