"""Passes a request's head to Dynamo's HTTP server, and its answer back to the client."""

import asyncio
from collections.abc import Callable
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web

from router.gate_note import MARK
from router.http.connection import ClientConnection
from router.http.errors import with_true_status
from router.http.upstream import Upstream

MAX_INLINE_BYTES = 2**14  # a larger body is worked on in a thread, so that streams keep flowing
# No others are passed on: Dynamo lets a header choose the worker, the request's id or its salt.
_FORWARDED_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")
_MARK = msgspec.json.encode(MARK).strip(b'"')


class Translation:
    """From Dynamo's answer to the client's. This one is for the routes that Dynamo speaks."""

    def whole(self, answer: bytes) -> bytes:
        return answer

    def events(self, events: bytes) -> bytes:
        return events

    def cut(self, message: str) -> bytes:
        """A stream's last event, as Dynamo writes its own."""
        error = {"message": message, "type": "service_unavailable", "code": 503}
        return b"data: %b\n\n" % msgspec.json.encode({"error": error})


def request_head(request: web.BaseRequest, target: str, num_bytes: int) -> bytes:
    """aiohttp leaves the body out of the answer to HEAD by itself."""
    method = "GET" if request.method == "HEAD" else request.method
    lines = [f"{method} {target} HTTP/1.1\r\nhost: localhost".encode(errors="surrogateescape")]
    lines += [
        b": ".join(each) for each in request.raw_headers if each[0].lower() in _FORWARDED_HEADERS
    ]
    lines.append(b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % num_bytes)
    return b"\r\n".join(lines)


async def relay(
    request: web.BaseRequest,
    upstream: Upstream,
    translation: Translation,
    why_cut: Callable[[], str],
) -> web.StreamResponse:
    """A stream that is cut ends with an error, so that it cannot be taken for a whole one."""
    if not upstream.headers.get("content-type", "").startswith("text/event-stream"):
        body = (await upstream.read_all()).replace(_MARK, b"")
        if len(body) > MAX_INLINE_BYTES:
            body = await asyncio.to_thread(translation.whole, body)
        else:
            body = translation.whole(body)
        return web.Response(body=body, headers=upstream.headers)

    def translated(events: bytes) -> bytes:
        return translation.events(with_true_status(events).replace(_MARK, b""))

    response = web.StreamResponse(headers=upstream.headers)
    connection = cast(ClientConnection, request.protocol)
    connection.is_streaming = True
    if request.version != HttpVersion11:  # without chunks, only closing can end it
        response.force_close()
    await response.prepare(request)
    connection.write_part(translated(upstream.take_events()))
    try:
        rest = await upstream.read_all(lambda events: connection.write_part(translated(events)))
        last = translated(rest)
    except OSError:
        last = translation.cut(why_cut())
    await response.write_eof(last)
    return response
