"""Clients' connections: aiohttp's, which also answer a half-close and give way when idle."""

import asyncio
import logging
import resource
import socket
from http import HTTPStatus

from aiohttp import HttpVersion11, web

from router.http.errors import Refusal, error_response
from router.http.upstream import UpstreamPool

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
MAX_UNSENT_BYTES = 4 * 2**20
MAX_UNFINISHED_BYTES = 2**28  # of all the bodies that are still arriving
# Besides the client's socket, a stream has both ends of ours to Dynamo's server, and the router's.
_FILES_A_STREAM, _SPARE_FILES = 3, 256
_FIRST_CHECK_S, _LAST_CHECK_S = 0.002, 1.0
# Of the event loop. aiohttp takes three to reach a request that it has already read.
_TURNS_TO_NEXT_REQUEST = 10

_log = logging.getLogger(__name__)


class Connections:
    """When files or memory run short, the client that has kept us waiting longest is closed.

    So idle connections and slow senders cannot keep out clients that have a request ready.
    """

    def __init__(self, upstreams: UpstreamPool) -> None:
        self.max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._upstreams = upstreams
        self._open: set[ClientConnection] = set()
        self._waiting: dict[ClientConnection, int] = {}  # the bytes of its body, oldest first
        self._unfinished_bytes = 0

    @property
    def have_unsent_bytes(self) -> bool:
        return any(each.transport and each.transport.get_write_buffer_size() for each in self._open)

    def add(self, connection: "ClientConnection") -> None:
        self._make_room(1)
        self._open.add(connection)
        self.wait_for(connection)

    def remove(self, connection: "ClientConnection") -> None:
        self.stop_waiting(connection)
        self._open.discard(connection)

    def wait_for(self, connection: "ClientConnection", num_bytes: int = 0) -> None:
        """It owes us a request, or the rest of a body of which `num_bytes` have come."""
        if connection in self._open:
            self._unfinished_bytes += num_bytes - self._waiting.get(connection, 0)
            self._waiting[connection] = num_bytes
        while self._unfinished_bytes > MAX_UNFINISHED_BYTES:
            self._close(next(each for each, held in self._waiting.items() if held))

    def stop_waiting(self, connection: "ClientConnection") -> None:
        self._unfinished_bytes -= self._waiting.pop(connection, 0)

    def make_room_for_stream(self) -> bool:
        return self._make_room(_FILES_A_STREAM)

    def _make_room(self, num_files: int) -> bool:
        most = self.max_files - _SPARE_FILES - _FILES_A_STREAM * self._upstreams.num_taken
        while len(self._open) + num_files > most:
            if not self._waiting:
                return False
            self._close(next(iter(self._waiting)))
        return True

    def _close(self, connection: "ClientConnection") -> None:
        self.remove(connection)
        if connection.transport:
            connection.transport.abort()


class ClientConnection(web.RequestHandler):
    others: Connections
    request: web.BaseRequest | None = None  # the one being answered
    is_streaming = False  # its answer has begun
    _num_idle_checks = 0  # since its last request

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.others.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.others.remove(self)
        super().connection_lost(exc)

    def begin(self, request: web.BaseRequest) -> None:
        self.request, self._num_idle_checks = request, 0
        self.others.stop_waiting(self)

    def end(self) -> None:
        self.request, self.is_streaming = None, False
        self.others.wait_for(self)

    def write_part(self, data: bytes) -> None:
        """More of a prepared stream. aiohttp's own `write` would wake a task for each part."""
        transport = self.transport
        if not (data and transport and self.request) or transport.is_closing():
            return
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()
        elif self.request.version == HttpVersion11:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        else:
            transport.write(data)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log the bytes that it cannot parse, and they may hold a prompt."""
        if status != HTTPStatus.BAD_REQUEST:
            _log.error("a request failed", exc_info=exc)
        cause = "this is not valid HTTP/1.1" if status == HTTPStatus.BAD_REQUEST else "it failed"
        response = error_response(request.path, Refusal(status, cause))
        response.force_close()
        return response

    def eof_received(self) -> bool:  # type: ignore[override]
        """Before an answer, a hang-up and a half-close look alike. During one, it is a hang-up."""
        if self.is_streaming:
            return False
        self._check(_FIRST_CHECK_S, has_probed=False)
        return True

    def _check(self, delay_s: float, has_probed: bool) -> None:
        """A client that has gone answers an interim response with a reset."""
        transport, request = self.transport, self.request
        if transport is None or transport.is_closing():
            return
        if request and not (has_probed or self.is_streaming) and request.version == HttpVersion11:
            transport.write(CONTINUE)
            has_probed = True
        if request is None and not transport.get_write_buffer_size():
            self._num_idle_checks += 1
            if self._num_idle_checks > _TURNS_TO_NEXT_REQUEST:
                transport.close()
            else:
                asyncio.get_running_loop().call_soon(self._check, delay_s, has_probed)
        elif transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
        else:
            next_s = min(2 * delay_s, _LAST_CHECK_S)
            asyncio.get_running_loop().call_later(delay_s, self._check, next_s, has_probed)
