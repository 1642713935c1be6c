"""Every refusal in OpenAI's form, whichever process made it."""

import contextlib
from http import HTTPStatus

import msgspec
from aiohttp import web

from splitserve.errors import CannotMove, ContextFull

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_MAX_MESSAGE_LENGTH = 1000  # Dynamo's messages may quote a whole field
_NOT_MOVED = b'"message":"' + CannotMove.PREFIX.encode()


def error_response(status: int, message: str, code: str | None = None) -> web.Response:
    if ContextFull.PREFIX in message:  # agents shorten their history on this code
        code = "context_length_exceeded"
    if len(message) > _MAX_MESSAGE_LENGTH:
        half = _MAX_MESSAGE_LENGTH // 2
        message = f"{message[:half]} ... {message[-half:]}"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {
        "message": message,
        "type": "rate_limit_error" if status == 429 else kind,
        "param": None,
        "code": code or _CODES.get(status),
    }
    return web.Response(
        status=status,
        body=msgspec.json.encode({"error": error}),
        content_type="application/json",
        headers=_HEADERS.get(status),
    )


def error_event(message: str, *, is_named: bool) -> bytes:
    """A stream's last event, as Dynamo writes its own. Those of `/v1/responses` have names."""
    error = {"message": message, "type": "service_unavailable", "code": 503}
    if not is_named:
        return b"data: %b\n\n" % msgspec.json.encode({"error": error})
    event = {"type": "error", "code": "server_error", "message": message, "param": None}
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event | {"error": error})


def with_true_status(events: bytes) -> bytes:
    """Inside a stream too, an error keeps its message only by posing as a 400."""
    if _NOT_MOVED not in events:
        return events
    return events.replace(
        b'"invalid_request_error","code":400', b'"service_unavailable","code":503'
    )


def message_in(status: int, answer: bytes) -> str:
    """The cause that one of Dynamo's refusals gives."""
    with contextlib.suppress(msgspec.MsgspecError):
        match msgspec.json.decode(answer):
            case {"message": str(message)} | {"error": {"message": str(message)}}:
                return message
    return answer.decode(errors="replace") or HTTPStatus(status).phrase
