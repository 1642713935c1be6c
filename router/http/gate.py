"""The public HTTP server, in front of Dynamo's.

It does what Dynamo's cannot be set to do: check the API key, check and rewrite request bodies,
give a 429 or 503 its reason, cut off a reader that has stopped,
and add our metrics.
"""

import asyncio
import contextlib
import hashlib
import resource
import socket
import time
from collections.abc import Awaitable, Callable
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.http.connection import CONTINUE, ClientConnection, error_response
from router.http.hold_off import HoldOff
from router.http.prompt_format import PromptFormat
from router.http.request_body import CHAT, COMPLETIONS, read_json, rewrite
from router.http.upstream import Upstream, UpstreamPool
from splitserve.errors import BadInput, CannotMove, Overloaded

IDLE_S = 75.0  # for a request's head to arrive, and again for its body
_LINGER_S = 30.0  # for a refused client to finish sending, since closing would destroy the answer
_MAX_HEADER_BYTES = 2**16
# A stream has the client's socket, both ends of ours to Dynamo's server, and the router's.
_FILES_A_STREAM, _SPARE_FILES = 4, 256
_GENERATING = (CHAT, COMPLETIONS, "/v1/responses")
# No others are passed on, since Dynamo lets a header choose the worker or the request's id.
_FORWARDED_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")
_NOT_MOVED = b'"message":"' + CannotMove.PREFIX.encode()


class Gate:
    def __init__(
        self,
        upstream_port: int,
        model: str,
        prompts: PromptFormat,
        max_body_bytes: int,
        metrics: Callable[[], Awaitable[bytes]],
        keys: tuple[str, ...] = (),
    ) -> None:
        self._upstreams = UpstreamPool(upstream_port)
        self._model = model
        self._prompts = prompts
        self._max_body_bytes = max_body_bytes
        self._metrics = metrics
        self._keys = {hashlib.sha256(key.encode()).digest() for key in keys}
        self._server: web.Server | None = None
        self._max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.is_open = False
        self.num_requests = 0
        self.hold_off = HoldOff()

    @property
    def is_busy(self) -> bool:
        connections = self._server.connections if self._server else []
        transports = (each.transport for each in connections if each.transport)
        return self.num_requests > 0 or any(each.get_write_buffer_size() for each in transports)

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        server = self._server = web.Server(self._handle, handler_cancellation=True)

        def connection() -> ClientConnection:
            return ClientConnection(
                server,
                loop=loop,
                access_log=None,  # type: ignore[arg-type]
                keepalive_timeout=IDLE_S,
                lingering_time=_LINGER_S,
                max_field_size=_MAX_HEADER_BYTES,
            )

        return await loop.create_server(connection, sock=listener, backlog=4096)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, request.protocol)
        connection.begin(request)
        self.num_requests += 1
        try:
            return await self._route(request)
        except BadInput as error:
            return error_response(400, str(error))
        finally:
            connection.end()
            self.num_requests -= 1

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        digest = hashlib.sha256(given.strip().encode(errors="surrogateescape")).digest()
        if self._keys and not (scheme.lower() == "bearer" and digest in self._keys):
            message, code = "send the API key as `Authorization: Bearer`", "invalid_api_key"
            error = {"error": {"message": message, "type": code, "code": code}}
            return web.json_response(error, status=401, headers={"WWW-Authenticate": "Bearer"})
        path, is_read = request.path, request.method in ("GET", "HEAD")
        if is_read and path == "/metrics":
            headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
            return web.Response(body=await self._metrics(), headers=headers)
        if not self.is_open:
            if is_read and path == "/v1/models":
                return web.json_response({"object": "list", "data": []})
            return error_response(503, "the deployment is starting or stopping")
        if request.method != "POST" or path not in _GENERATING:
            return await self._forward(request)
        if request.content_type != "application/json":
            return error_response(415, "send the body as Content-Type: application/json")
        body = await self._read_body(request)
        if isinstance(body, web.Response):
            body.force_close()
            return body
        if reason := self.hold_off.refusal(time.monotonic(), len(body)):
            return error_response(429, reason)
        if _FILES_A_STREAM * self.num_requests > self._max_files - _SPARE_FILES:
            cause = f"its limit of {self._max_files:,} open files (ulimit -n)"
            return error_response(503, f"the frontend holds as many streams as {cause} allows")
        fields = read_json(body)
        is_ours = fields.get("model") == self._model
        return await self._forward(
            request, await rewrite(path, fields, self._prompts), len(body), is_ours
        )

    async def _read_body(self, request: web.BaseRequest) -> bytes | web.Response:
        """The body, decompressed, or else the refusal."""
        body, limit = bytearray(), self._max_body_bytes
        if (request.content_length or 0) <= limit:
            expects = request.headers.get("Expect", "").lower() == "100-continue"
            if expects and request.version == HttpVersion11 and request.transport:
                request.transport.write(CONTINUE)
            try:
                async with asyncio.timeout(None if request.content.is_eof() else IDLE_S):
                    while len(body) <= limit and (data := await request.content.readany()):
                        body += data
            except TimeoutError:
                return error_response(408, f"the body did not arrive within {IDLE_S:g} s")
            except (web.RequestPayloadError, HttpProcessingError):
                return error_response(400, "the body's chunks or compression are damaged")
            if len(body) <= limit:
                return bytes(body)
        return error_response(413, f"the request is over the limit of {limit:,} bytes")

    async def _forward(
        self, request: web.BaseRequest, body: bytes = b"", num_bytes: int = 0, is_ours: bool = False
    ) -> web.StreamResponse:
        """`num_bytes` is the size of the client's own body. `is_ours`: it named our model."""
        connection, asked_at = cast(ClientConnection, request.protocol), time.monotonic()
        upstream = None
        try:
            upstream = await self._upstreams.take()
            await upstream.send(_head(request, len(body)) + body)
            if upstream.status == 200:
                response = await self._relay(request, upstream)
                if body:
                    self.hold_off.end(time.monotonic())
                return response
            answer = await upstream.read_all()
        except OSError:
            if connection.is_streaming:  # a cut answer must not look like one that ended
                connection.abort()
            return error_response(503, "the frontend is not answering")
        finally:
            if upstream:
                self._upstreams.give_back(upstream)
        message = _message_in(answer)
        if message.startswith(Overloaded.PREFIX):
            self.hold_off.begin(time.monotonic(), asked_at, num_bytes, message)
            return error_response(429, message)
        if message.startswith(CannotMove.PREFIX):
            return error_response(503, message)
        # With no router in discovery, Dynamo turns the route off or forgets the model.
        if upstream.status == 503 or (upstream.status == 404 and body and (is_ours or not answer)):
            return error_response(503, "no router or worker can serve now; the logs say why")
        return web.Response(status=upstream.status, body=answer, headers=upstream.headers)

    async def _relay(self, request: web.BaseRequest, upstream: Upstream) -> web.StreamResponse:
        if not upstream.headers.get("content-type", "").startswith("text/event-stream"):
            return web.Response(body=await upstream.read_all(), headers=upstream.headers)
        response = web.StreamResponse(headers=upstream.headers)
        connection = cast(ClientConnection, request.protocol)
        connection.is_streaming = True
        if request.version != HttpVersion11:  # without chunks, only closing can end it
            response.force_close()
        await response.prepare(request)
        connection.write_part(_with_true_status(upstream.take()))
        last = await upstream.read_all(lambda data: connection.write_part(_with_true_status(data)))
        await response.write_eof(_with_true_status(last))
        return response


def _head(request: web.BaseRequest, num_bytes: int) -> bytes:
    """aiohttp leaves the body out of the answer to HEAD by itself."""
    method = "GET" if request.method == "HEAD" else request.method
    target = request.rel_url.raw_path_qs.encode(errors="surrogateescape")
    lines = [b"%s %s HTTP/1.1\r\nhost: localhost" % (method.encode(), target)]
    lines += [
        b": ".join(each) for each in request.raw_headers if each[0].lower() in _FORWARDED_HEADERS
    ]
    lines.append(b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % num_bytes)
    return b"\r\n".join(lines)


def _with_true_status(events: bytes) -> bytes:
    """Inside a stream too, an error keeps its message only by posing as a 400."""
    if _NOT_MOVED not in events:
        return events
    return events.replace(
        b'"invalid_request_error","code":400', b'"service_unavailable","code":503'
    )


def _message_in(answer: bytes) -> str:
    with contextlib.suppress(msgspec.MsgspecError):
        return str(msgspec.json.decode(answer, type=dict).get("message"))
    return ""
