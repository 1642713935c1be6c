"""The public HTTP server, in front of Dynamo's.

It does what Dynamo's cannot be set to do: check the API key, check and rewrite request bodies,
keep tenants' caches apart, keep one client from harming the others, and add our metrics.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.http import limits, routes
from router.http.connection import CONTINUE, ClientConnection, Connections
from router.http.errors import Refusal, error_response, message_in
from router.http.hold_off import HoldOff
from router.http.intake import Forwarded, Intake
from router.http.prompt_format import PromptFormat
from router.http.relay import MAX_INLINE_BYTES, relay, request_head
from router.http.tenants import Tenants
from router.http.upstream import UpstreamPool
from splitserve.errors import BadInput, CannotMove, Overloaded

IDLE_S = 75.0  # for a request's head to arrive, and again for its body
_LINGER_S = 30.0  # for a refused client to finish sending, since closing would destroy the answer
_MAX_HEADER_BYTES = 2**16
_OPENAPI_S = 10.0


class Gate:
    def __init__(
        self,
        upstreams: UpstreamPool,
        model: str,
        prompts: PromptFormat,
        max_seq_len: int,
        metrics: Callable[[], Awaitable[bytes]],
        tenants: Tenants,
    ) -> None:
        self._upstreams = upstreams
        self._intake = Intake(model, prompts, max_seq_len, tenants)
        self._max_seq_len = max_seq_len
        self._metrics = metrics
        self._tenants = tenants
        self._connections = Connections(upstreams)
        self.is_open = False
        self.num_requests = 0
        self.hold_off = HoldOff()

    @property
    def is_busy(self) -> bool:
        return self.num_requests > 0 or self._connections.have_unsent_bytes

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        server = web.Server(self._handle, handler_cancellation=True)

        def connection() -> ClientConnection:
            made = ClientConnection(
                server,
                loop=loop,
                access_log=None,  # type: ignore[arg-type]
                keepalive_timeout=IDLE_S,
                lingering_time=_LINGER_S,
                max_field_size=_MAX_HEADER_BYTES,
            )
            made.others = self._connections
            return made

        return await loop.create_server(connection, sock=listener, backlog=4096)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, request.protocol)
        connection.begin(request)
        self.num_requests += 1
        try:
            return await self._route(request)
        except BadInput as error:
            return error_response(request.path, Refusal(400, str(error)))
        except Refusal as refusal:
            return error_response(request.path, refusal)
        finally:
            connection.end()
            self.num_requests -= 1

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        given = (request.headers.get(name, "") for name in ("Authorization", "x-api-key"))
        if (tenant := self._tenants.identify(*given)) is None:
            raise Refusal(401, "send the API key as `Authorization: Bearer` or as `x-api-key`")
        path, is_read = request.path, request.method in ("GET", "HEAD")
        if is_read and path == "/metrics":
            headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
            return web.Response(body=await self._metrics(), headers=headers)
        if not self.is_open:
            if is_read and path == "/v1/models":
                return web.json_response({"object": "list", "data": []})
            raise Refusal(503, "the deployment is starting or stopping")
        if is_read and path == routes.OPENAPI:
            if not (document := await self._upstreams.get(path, _OPENAPI_S)):
                raise Refusal(503, self._why_cut())
            return web.json_response(body=routes.openapi(document))
        if request.method != "POST" or path not in routes.POSTED:
            return await self._forward(
                request, Forwarded(routes.target_of(request.rel_url.raw_path_qs))
            )
        if request.content_type != "application/json":
            raise Refusal(415, "send the body as Content-Type: application/json")
        try:
            body = await self._read_body(request)
        except Refusal as refusal:
            response = error_response(path, refusal)
            response.force_close()
            return response
        # Another tenant, or a higher priority, may be served where this request was not.
        may_wait = path in routes.ANSWERED and b'priority"' not in body
        like = (tenant, len(body)) if may_wait else None
        if like and (reason := self.hold_off.refusal(time.monotonic(), *like)):
            raise Refusal(429, reason)
        if len(body) > MAX_INLINE_BYTES:
            prepared = await asyncio.to_thread(self._intake.prepare, path, body, tenant)
        else:
            prepared = self._intake.prepare(path, body, tenant)
        if isinstance(prepared, bytes):
            return web.json_response(body=prepared)
        if not self._connections.make_room_for_stream():
            cause = f"its limit of {self._connections.max_files:,} open files (ulimit -n)"
            raise Refusal(503, f"the frontend holds as many streams as {cause} allows")
        return await self._forward(request, prepared, like)

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        """The body, decompressed."""
        connection = cast(ClientConnection, request.protocol)
        body, limit = bytearray(), limits.max_body_bytes(self._max_seq_len)
        if (request.content_length or 0) <= limit:
            expects = request.headers.get("Expect", "").lower() == "100-continue"
            if expects and request.version == HttpVersion11 and request.transport:
                request.transport.write(CONTINUE)
            try:
                async with asyncio.timeout(None if request.content.is_eof() else IDLE_S):
                    while len(body) <= limit and not request.content.at_eof():
                        self._connections.wait_for(connection, len(body))
                        body += await request.content.readany()
            except TimeoutError:
                raise Refusal(408, f"the body did not arrive within {IDLE_S:g} s") from None
            except (web.RequestPayloadError, HttpProcessingError):
                raise Refusal(400, "the body's chunks or compression are damaged") from None
            if len(body) <= limit:
                self._connections.stop_waiting(connection)
                return bytes(body)
        raise Refusal(413, f"the request is over the limit of {limit:,} bytes")

    async def _forward(
        self,
        request: web.BaseRequest,
        forwarded: Forwarded,
        like: tuple[str, int] | None = None,
    ) -> web.StreamResponse:
        """`like` is its tenant and its own size, for a hold-off."""
        asked_at, body = time.monotonic(), forwarded.body
        try:
            async with self._upstreams.take() as upstream:
                await upstream.send(request_head(request, forwarded.target, len(body)) + body)
                if upstream.status == 200:
                    response = await relay(request, upstream, forwarded.translation, self._why_cut)
                    if body:
                        self.hold_off.end(time.monotonic())
                    return response
                answer, status, headers = (
                    await upstream.read_all(),
                    upstream.status,
                    upstream.headers,
                )
        except OSError:
            raise Refusal(503, self._why_cut()) from None
        message = message_in(status, answer)
        if message.startswith(Overloaded.PREFIX):
            if like:
                self.hold_off.begin(time.monotonic(), asked_at, *like, message)
            raise Refusal(429, message)
        if message.startswith(CannotMove.PREFIX):
            raise Refusal(503, message)
        # With no router in discovery, Dynamo turns the route off or forgets the model.
        if status == 503 or (status == 404 and body and (forwarded.is_ours or not answer)):
            raise Refusal(503, "no router or worker can serve now; the logs say why")
        if status == 404 and body:
            raise self._intake.unknown_model(message)
        if status < 400:
            return web.Response(status=status, body=answer, headers=headers)
        response = error_response(request.path, Refusal(status, message))
        response.headers.update({name: headers[name] for name in headers.keys() - {"content-type"}})
        return response

    def _why_cut(self) -> str:
        if self.is_open:
            return "the frontend is not answering"
        return "the deployment stopped before this answer ended: send the request again"
