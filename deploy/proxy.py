"""`python -m deploy.proxy HOST PORT UPSTREAM_PORT`: the key check of earlier launch files.

They give the key to this process alone, and run the frontend behind it on loopback. Files written
today give the key to the frontend, and do not use this.
"""

import contextlib
import resource
import sys
from collections.abc import Mapping

import aiohttp
import uvloop
from aiohttp import web
from yarl import URL

from splitserve.errors import BadInput
from splitserve.runtime.api_key import api_key, key_refusal

# These describe one connection, and the key is for us alone.
_NOT_FORWARDED = frozenset(
    {"authorization", "connection", "expect", "host", "keep-alive", "proxy-authorization"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
_DRAIN_S = 30


def _forwarded(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _NOT_FORWARDED]


async def _application(key: str, upstream_port: int) -> web.Application:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=("Content-Type",),
    )

    async def relay(request: web.Request) -> web.StreamResponse:
        if (refusal := key_refusal(request, key)) is not None:
            return refusal
        url = URL(f"http://127.0.0.1:{upstream_port}{request.rel_url.raw_path_qs}", encoded=True)
        headers = _forwarded(request.headers)
        body = request.content if request.body_exists else None
        try:
            answer = await session.request(request.method, url, headers=headers, data=body)
        except aiohttp.ClientError:
            error = {"message": "the frontend is not answering", "code": "unavailable"}
            return web.json_response({"error": error | {"type": "unavailable"}}, status=502)
        response = web.StreamResponse(status=answer.status, headers=_forwarded(answer.headers))
        async with answer:
            with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
                return response
        if request.transport:  # a cut stream must not look like one that ended
            request.transport.close()
        return response

    app = web.Application(handler_args={"auto_decompress": False})
    app.on_cleanup.append(lambda _: session.close())
    app.router.add_route("*", "/{path:.*}", relay)
    return app


def main(host: str, port: str, upstream_port: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each stream
    try:
        web.run_app(
            _application(api_key(), int(upstream_port)),
            host=host,
            port=int(port),
            loop=uvloop.new_event_loop(),
            backlog=4096,
            handler_cancellation=True,  # a client that leaves cancels its request
            shutdown_timeout=_DRAIN_S,
            access_log=None,
            print=None,
        )
    except BadInput as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"cannot listen on {host}:{port}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
