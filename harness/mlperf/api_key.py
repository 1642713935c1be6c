"""The endpoint's API key, which comes from the environment and is never stored."""

import os

from splitserve.errors import BadInput

KEY_VARIABLES = ("SPLITSERVE_API_KEY", "OPENAI_API_KEY")


def api_key() -> str:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise BadInput(f"{name} must be printable ASCII")
            return key
    return ""


def without_key(message: str) -> str:
    """Servers quote a key that they refuse, and our messages are stored."""
    key = api_key()
    return message.replace(key, "<key>") if len(key) >= 8 else message
