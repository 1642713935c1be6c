"""Who is asking, and whose cached prefixes they may share."""

import hashlib

import msgspec

from router.http.chat_messages import Json
from splitserve.errors import BadInput

_END_USER_FIELDS = ("user", "safety_identifier")


class Tenants:
    """Each API key is a tenant, known by its digest. Without keys there is one, named ""."""

    def __init__(self, keys: tuple[str, ...] = (), *, users_share: bool = False) -> None:
        self._names = set(map(_digest, keys))
        self._user_fields = () if users_share else _END_USER_FIELDS

    def identify(self, authorization: str, api_key: str = "") -> str | None:
        """None for a wrong key. Digests are compared, so the time taken tells nothing of a key."""
        if not self._names:
            return ""
        scheme, _, key = authorization.partition(" ")
        given = (key if scheme.lower() == "bearer" else "", api_key)  # Anthropic's is `x-api-key`
        names = (_digest(each.strip()) for each in given)
        return next((name for name in names if name in self._names), None)

    def set_cache_salt(self, request: Json, tenant: str) -> None:
        """Every engine keeps different salts' prefixes apart, and the routers' indexes do too.

        A client's own salt is hashed with the rest, so that it cannot choose another's.
        """
        nvext = request.get("nvext", {})
        if not isinstance(nvext, dict):
            raise BadInput("nvext must be an object")
        salts = [request.pop("cache_salt", None), nvext.pop("cache_salt", None)]
        if not all(isinstance(salt, str | None) for salt in salts):
            raise BadInput("cache_salt must be a string")
        users = [request.get(name) or None for name in self._user_fields]
        own = sorted(set(filter(None, salts)))
        if tenant or any(users) or own:
            salt = _digest(msgspec.json.encode([tenant, users, own]).decode())
            request["nvext"] = nvext | {"cache_salt": salt}


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).hexdigest()
