"""A reverse proxy that checks an API key, in front of Dynamo's frontend, which checks none."""

import argparse
import hmac
import os
import resource
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from splitserve.errors import BadInput

if TYPE_CHECKING:
    from aiohttp import web

KEY_VARIABLE = "SPLITSERVE_API_KEY"
KEY_FILE_VARIABLE = "SPLITSERVE_API_KEY_FILE"  # for platforms whose secrets are files

# These describe one connection, and the key is for us alone.
_NOT_FORWARDED = frozenset(
    {"authorization", "connection", "expect", "host", "keep-alive", "proxy-authorization"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
_DRAIN_S = 30


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and (path := os.environ.get(KEY_FILE_VARIABLE)):
        try:
            key = Path(path).read_text(errors="replace").strip()
        except OSError as error:
            raise BadInput(f"{KEY_FILE_VARIABLE}: cannot read {path}: {error.strerror}") from error
    if not key:
        raise BadInput(
            f"an endpoint beyond loopback needs an API key: set {KEY_VARIABLE}, "
            "or pass --no-auth to let anyone who can reach it use it"
        )
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{KEY_VARIABLE} must be printable ASCII, so that clients can send it")
    return key


def proxy_arguments(host: str, port: int, upstream_port: int) -> list[str]:
    """What follows `python`. The proxy takes the key from its environment."""
    return ["-P", "-m", "deploy.proxy", host, str(port), str(upstream_port)]


def _forwarded(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _NOT_FORWARDED]


def _application(key: str, upstream_port: int) -> "web.Application":
    import aiohttp
    from aiohttp import web
    from yarl import URL

    upstream = web.AppKey("upstream", aiohttp.ClientSession)

    async def session(app: web.Application) -> AsyncIterator[None]:
        # The frontend lacks TCP_NODELAY, which costs a reused connection 40 ms a request.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        ) as app[upstream]:
            yield

    def refusal(status: int, code: str, message: str) -> web.Response:
        error = {"message": message, "type": code, "code": code}
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return web.json_response({"error": error}, status=status, headers=headers)

    async def relay(request: web.Request) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        offered = given.strip().encode(errors="replace")
        if scheme.lower() != "bearer" or not hmac.compare_digest(offered, key.encode()):
            return refusal(401, "invalid_api_key", "send the API key as `Authorization: Bearer`")
        url = URL(f"http://127.0.0.1:{upstream_port}{request.rel_url.raw_path_qs}", encoded=True)
        try:
            answer = await request.app[upstream].request(
                request.method,
                url,
                headers=_forwarded(request.headers),
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            return refusal(502, "unavailable", "the frontend is not answering")
        async with answer:
            response = web.StreamResponse(status=answer.status, headers=_forwarded(answer.headers))
            try:
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, ConnectionError):
                # A cut stream must look cut to the client, and not like one that ended.
                if request.transport is not None:
                    request.transport.close()
            return response

    app = web.Application(handler_args={"auto_decompress": False})
    app.cleanup_ctx.append(session)
    app.router.add_route("*", "/{path:.*}", relay)
    return app


def main() -> None:
    import uvloop
    from aiohttp import web

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    parser.add_argument("upstream_port", type=int)
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each stream
    try:
        web.run_app(
            _application(api_key(), args.upstream_port),
            host=args.host,
            port=args.port,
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
        sys.exit(f"cannot listen on {args.host}:{args.port}: {error.strerror}")


if __name__ == "__main__":
    main()
