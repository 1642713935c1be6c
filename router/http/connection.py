"""A client's connection: aiohttp's, which also answers a client that has half-closed it."""

import asyncio
import logging
import socket
from http import HTTPStatus

import msgspec
from aiohttp import HttpVersion11, web

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_FIRST_CHECK_S, _LAST_CHECK_S = 0.002, 1.0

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
        if self.is_streaming or self._is_idle():
            return False
        self._check(_FIRST_CHECK_S, has_probed=False)
        return True

    def _is_idle(self) -> bool:
        return self._waiter is not None and not self._waiter.done()  # aiohttp awaits a request

    def _check(self, delay_s: float, has_probed: bool) -> None:
        """A client that has gone answers an interim response with a reset."""
        transport, request = self.transport, self.request
        if transport is None or transport.is_closing():
            return
        if request and not (has_probed or self.is_streaming) and request.version == HttpVersion11:
            transport.write(CONTINUE)
            has_probed = True
        if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
        elif self._is_idle():
            transport.close()
        else:
            next_s = min(2 * delay_s, _LAST_CHECK_S)
            asyncio.get_running_loop().call_later(delay_s, self._check, next_s, has_probed)
