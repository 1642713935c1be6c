"""The HTTP responses that the gate writes itself."""

import contextlib
from http import HTTPStatus

import msgspec

from splitserve.errors import Overloaded

JSON = "application/json"


def overload_message(body: bytes) -> str | None:
    """The reason for the 429 that the body of one of Dynamo's 400s stands for, if it does."""
    with contextlib.suppress(msgspec.MsgspecError):
        error = msgspec.json.decode(body, type=dict)
        if (message := str(error.get("message"))).startswith(Overloaded.PREFIX):
            return message
    return None


def overload_response(message: str) -> bytes:
    return response(429, JSON, error_body(429, message), "retry-after: 1")


def error_body(status: int, message: str) -> bytes:
    """In the form of Dynamo's own."""
    error = {"message": message, "type": HTTPStatus(status).phrase, "code": status}
    return msgspec.json.encode(error)


def response(status: int, content_type: str, body: bytes, header: str) -> bytes:
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {content_type}\r\n"
        f"content-length: {len(body)}\r\n{header}\r\n\r\n"
    )
    return head.encode() + body
