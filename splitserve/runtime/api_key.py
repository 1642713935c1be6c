"""The keys that an endpoint's clients must send. Each key is a tenant."""

import os

from splitserve.config.deployment import Network
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import is_loopback

KEY_VARIABLE = "SPLITSERVE_API_KEY"
KEY_FILE_VARIABLE = "SPLITSERVE_API_KEY_FILE"
_MAX_FILE_CHARACTERS = 100_000  # the supervisor hands the keys on in one environment variable


def needs_key(network: Network) -> bool:
    """Whether the endpoint refuses to start without a key. One that is set is always checked."""
    return not (network.no_auth or is_loopback(network.host))


def endpoint_keys(network: Network) -> tuple[str, ...]:
    """The keys that this endpoint checks. With none, it is open."""
    keys = api_keys()
    if not keys and needs_key(network):
        raise BadInput(
            f"an endpoint beyond loopback needs an API key: set {KEY_VARIABLE}, "
            "or pass --no-auth to let anyone who can reach it use it"
        )
    return keys


def api_keys() -> tuple[str, ...]:
    """The variable's keys, then the file's."""
    keys = _keys_in(os.environ.get(KEY_VARIABLE, ""), KEY_VARIABLE)
    if path := os.environ.get(KEY_FILE_VARIABLE):
        source = f"{KEY_FILE_VARIABLE} ({path})"
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(_MAX_FILE_CHARACTERS + 1)
        except OSError as error:
            raise BadInput(f"cannot read {source}: {error.strerror}") from error
        if len(text) > _MAX_FILE_CHARACTERS:
            raise BadInput(f"{source} is over the limit of {_MAX_FILE_CHARACTERS:,} characters")
        if not (listed := _keys_in(text, source)):  # a secret that failed to arrive opens nothing
            raise BadInput(f"{source} holds no API key")
        keys += listed
    return tuple(dict.fromkeys(keys))


def _keys_in(text: str, source: str) -> list[str]:
    """A key a line. A comment would be a key that anyone can guess, so it is left out."""
    keys, is_lone_key = [], source == KEY_VARIABLE and "\n" not in text.strip()
    for number, line in enumerate(text.splitlines(), 1):
        key = line.strip()
        if not key or (key.startswith("#") and not is_lone_key):
            continue
        if not (key.isascii() and key.isprintable()):
            raise BadInput(
                f"line {number} of {source} must be printable ASCII, so that clients can send it"
            )
        keys.append(key)
    return keys
