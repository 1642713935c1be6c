"""Passes a request's head to Dynamo's HTTP server, and its answer back to the client."""

from collections.abc import Callable
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web

from router.gate_note import MARK
from router.http.connection import ClientConnection
from router.http.errors import error_event, with_true_status
from router.http.request_body import RESPONSES
from router.http.upstream import Upstream

# No others are passed on: Dynamo lets a header choose the worker, the request's id or its salt.
_FORWARDED_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")
_MARK = msgspec.json.encode(MARK).strip(b'"')


def request_head(request: web.BaseRequest, num_bytes: int) -> bytes:
    """aiohttp leaves the body out of the answer to HEAD by itself."""
    method = "GET" if request.method == "HEAD" else request.method
    target = request.rel_url.raw_path_qs.encode(errors="surrogateescape")
    lines = [b"%s %s HTTP/1.1\r\nhost: localhost" % (method.encode(), target)]
    lines += [
        b": ".join(each) for each in request.raw_headers if each[0].lower() in _FORWARDED_HEADERS
    ]
    lines.append(b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % num_bytes)
    return b"\r\n".join(lines)


async def relay(
    request: web.BaseRequest, upstream: Upstream, why_cut: Callable[[], str]
) -> web.StreamResponse:
    """A stream that is cut ends with an error, so that it cannot be taken for a whole one."""
    if not upstream.headers.get("content-type", "").startswith("text/event-stream"):
        body = await upstream.read_all()
        return web.Response(body=body.replace(_MARK, b""), headers=upstream.headers)
    response = web.StreamResponse(headers=upstream.headers)
    connection = cast(ClientConnection, request.protocol)
    connection.is_streaming = True
    if request.version != HttpVersion11:  # without chunks, only closing can end it
        response.force_close()
    await response.prepare(request)
    connection.write_part(_cleaned(upstream.take_events()))
    try:
        last = await upstream.read_all(lambda events: connection.write_part(_cleaned(events)))
    except OSError:
        last = error_event(why_cut(), is_named=request.path == RESPONSES)
    await response.write_eof(_cleaned(last))
    return response


def _cleaned(events: bytes) -> bytes:
    return with_true_status(events).replace(_MARK, b"")
