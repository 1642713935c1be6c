"""The endpoint's API key, which comes from the environment and is never stored."""

import os

from splitserve.errors import BadInput
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE, api_keys

_OPENAI_VARIABLE = "OPENAI_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE, KEY_FILE_VARIABLE, _OPENAI_VARIABLE)


def api_key() -> str:
    """The first of the keys that our own endpoint would check, or else OpenAI's variable."""
    if keys := api_keys():
        if path := os.environ.get(KEY_FILE_VARIABLE):  # the load generator runs in another folder
            os.environ[KEY_FILE_VARIABLE] = os.path.abspath(path)
        return keys[0]
    key = os.environ.get(_OPENAI_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{_OPENAI_VARIABLE} must be printable ASCII")
    return key


def without_key(message: str) -> str:
    """Servers quote a key that they refuse, and our messages are stored."""
    key = api_key()
    return message.replace(key, "<key>") if len(key) >= 8 else message
