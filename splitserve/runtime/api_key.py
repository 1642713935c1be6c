"""The key that clients of an endpoint beyond loopback must send."""

import hmac
import os
from pathlib import Path
from typing import TYPE_CHECKING

from splitserve.config.deployment import Network
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import is_loopback

if TYPE_CHECKING:
    from aiohttp import web

KEY_VARIABLE = "SPLITSERVE_API_KEY"
KEY_FILE_VARIABLE = "SPLITSERVE_API_KEY_FILE"  # for platforms whose secrets are files


def needs_key(network: Network) -> bool:
    return not (network.no_auth or is_loopback(network.host))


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


def key_refusal(request: "web.BaseRequest", key: str) -> "web.Response | None":
    """The 401 for a request that lacks the key."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    offered = given.strip().encode(errors="surrogateescape")
    if scheme.lower() == "bearer" and hmac.compare_digest(offered, key.encode()):
        return None
    from aiohttp import web  # only a server has it loaded

    message, code = "send the API key as `Authorization: Bearer`", "invalid_api_key"
    error = {"message": message, "type": code, "code": code}
    return web.json_response({"error": error}, status=401, headers={"WWW-Authenticate": "Bearer"})
