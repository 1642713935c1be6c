"""The gate, before a small server that stands where Dynamo's would."""

import contextlib

import aiohttp
from aiohttp import web

from router.http.gate import Gate
from router.http.limits import max_body_bytes
from router.http.tenants import Tenants
from router.http.upstream import UpstreamPool
from splitserve.runtime.ports import listen

MAX_SEQ_LEN = 100
LIMIT = max_body_bytes(MAX_SEQ_LEN)
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
EVENTS = {"content-type": "text/event-stream"}


@contextlib.asynccontextmanager
async def gate_before(prompts, handler, *keys):
    app = web.Application(client_max_size=2 * LIMIT)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    inner, outer = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
    await web.SockSite(runner, inner).start()
    upstreams = UpstreamPool(inner.getsockname()[1])
    gate = Gate(upstreams, "m", prompts, MAX_SEQ_LEN, None, Tenants(keys))
    gate.is_open = True
    server = await gate.listen(outer)
    try:
        yield gate, outer.getsockname()
    finally:
        server.close()
        await runner.cleanup()


async def echo(request):
    return web.Response(body=await request.read() or b"nothing")


def post(address, body=b"{}", path="/v1/completions", **headers):
    url, headers["content-type"] = f"http://127.0.0.1:{address[1]}", "application/json"
    return aiohttp.request("POST", f"{url}{path}", data=body, headers=headers)


def raw(body, more=b""):
    return HEAD + more + b"content-length: %d\r\n\r\n%s" % (len(body), body)
