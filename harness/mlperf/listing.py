"""From a URL to a server's address, the routes that it may have and the models that it lists."""

import http.client
from collections.abc import Sequence
from typing import Literal
from urllib.parse import quote, urlsplit

import msgspec

from harness.mlperf.api_key import KEY_VARIABLES, api_key
from harness.mlperf.events import error_text
from harness.mlperf.stream import Target
from splitserve.errors import BadInput, RunFailed

Route = Literal["completions", "chat"]
ROUTE_PATHS: dict[Route, str] = {"completions": "/completions", "chat": "/chat/completions"}
_TIMEOUT_S = 20


class Model(msgspec.Struct, frozen=True):
    id: str
    owned_by: str | None = None
    root: str | None = None  # the checkpoint behind an alias


class Listing(msgspec.Struct, frozen=True):
    targets: list[Target]  # where completions may be posted, the likeliest first
    models: list[Model]


class _Models(msgspec.Struct):
    data: list[Model]


def list_models(url: str, route: Route | None = None) -> Listing:
    """The URL may end in a route, in the base path of the routes, or above a `/v1`.

    Without `route`, both routes are targets: first the one that the URL names, or else completions.
    """
    host, port, path, tls = _parse_url(url)
    routes: list[Route] = ["completions", "chat"]
    if path.endswith(ROUTE_PATHS["chat"]):
        routes.reverse()
    base = path.removesuffix("/completions").removesuffix("/chat")
    bases = [base] if "v1" in base.split("/") else [f"{base}/v1", base]
    models: list[Model] = []
    for each in bases:
        address, status, body = _get(url, host, port, tls, f"{each}/models")
        if status in (401, 403):
            if each != bases[0]:
                break  # a gateway's answer for any path that is not one of its routes
            problem = "refuses the API key" if api_key() else "wants an API key"
            raise BadInput(f"{url} {problem}: set {' or '.join(KEY_VARIABLES)}")
        if status == 200 and (models := _models_in(body)):
            bases = [each]
            break
    paths = [each + ROUTE_PATHS[name] for each in bases for name in ([route] if route else routes)]
    targets = [Target(host=host, address=address, port=port, path=p, tls=tls) for p in paths]
    return Listing(targets, models)


def served_name(listing: Listing, candidates: Sequence[str]) -> str:
    """The first candidate that is listed, itself or behind an alias; else the only model listed."""
    if not listing.models:
        return candidates[0]
    names = {model.root: model.id for model in reversed(listing.models)}
    names |= {model.id: model.id for model in listing.models}
    if found := next((names[each] for each in candidates if each in names), None):
        return found
    if len(listing.models) > 1:
        listed = ", ".join(model.id for model in listing.models[:20])
        raise BadInput(f"the endpoint serves {listed}: choose with --served-model-name")
    return listing.models[0].id


def _get(url: str, host: str, port: int, tls: bool, path: str) -> tuple[str, int, bytes]:
    """The address that answered, the status and the body."""
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    connection, key = kind(host, port, timeout=_TIMEOUT_S), api_key()
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        address = connection.sock.getpeername()[0]
        response = connection.getresponse()
        return address, response.status, response.read(2**22)
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or error_text(str(error).encode())
        raise RunFailed(f"cannot reach {url}: {reason}") from error
    finally:
        connection.close()


def _models_in(body: bytes) -> list[Model]:
    try:
        return msgspec.json.decode(body, type=_Models).data
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []  # the route is optional; the first completion will show what the server is


def _parse_url(url: str) -> tuple[str, int, str, bool]:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError as error:
        raise BadInput(f"cannot read the URL: {error}") from error
    if parts.username or parts.password:
        raise BadInput(f"leave credentials out of the URL, and set {KEY_VARIABLES[0]}")
    is_name = host.isprintable() and host and " " not in host
    if parts.scheme not in ("http", "https") or not is_name or parts.query:
        raise BadInput(f"cannot read URL {url!r}: write it like http://127.0.0.1:8000")
    tls = parts.scheme == "https"
    return host, port or (443 if tls else 80), quote(parts.path.rstrip("/"), safe="/%:@"), tls
