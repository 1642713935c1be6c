"""A client's connection: aiohttp's, which also answers a client that has half-closed it."""

import asyncio
import logging
import socket
from http import HTTPStatus

import msgspec
from aiohttp import HttpVersion11, web

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
MAX_UNSENT_BYTES = 4 * 2**20
_FIRST_CHECK_S, _LAST_CHECK_S = 0.002, 1.0
# Of the event loop. aiohttp takes three to reach a request that it has already read.
_TURNS_TO_NEXT_REQUEST = 10

_log = logging.getLogger(__name__)


def error_response(status: int, message: str) -> web.Response:
    """In the form of Dynamo's own."""
    error = {"message": message, "type": HTTPStatus(status).phrase, "code": status}
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    body = msgspec.json.encode(error)
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)


class ClientConnection(web.RequestHandler):
    request: web.BaseRequest | None = None  # the one being answered
    is_streaming = False  # its answer has begun
    _num_idle_checks = 0  # since its last request

    def begin(self, request: web.BaseRequest) -> None:
        self.request, self._num_idle_checks = request, 0

    def end(self) -> None:
        self.request, self.is_streaming = None, False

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

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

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
        response = error_response(status, cause)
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
