"""Every refusal in the form of the API that was asked, whichever process made it."""

import contextlib
import re
from http import HTTPStatus

import msgspec
from aiohttp import web

from router.http.chat_messages import Json
from router.http.routes import MESSAGES
from splitserve.errors import CannotMove, ContextFull

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_LENGTHS = re.compile(r"is (\d+) tokens .* prompt's (\d+) tokens plus (\d+)")  # in `ContextFull`
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_MAX_MESSAGE_LENGTH = 1000  # Dynamo's messages may quote a whole field
_NOT_MOVED = b'"message":"' + CannotMove.PREFIX.encode()


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_response(path: str, refusal: Refusal) -> web.Response:
    status, message = refusal.status, str(refusal)
    if path.startswith(MESSAGES):
        error = anthropic_error(status, message)
    else:
        error = openai_error(status, message, refusal.code)
    return web.Response(
        status=status,
        body=msgspec.json.encode(error),
        content_type="application/json",
        headers=_HEADERS.get(status),
    )


def openai_error(status: int, message: str, code: str | None = None) -> Json:
    if ContextFull.PREFIX in message:  # agents shorten their history on this code
        code = "context_length_exceeded"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {
        "message": _shortened(message),
        "type": "rate_limit_error" if status == 429 else kind,
        "param": None,
        "code": code or _CODES.get(status),
    }
    return {"error": error}


def anthropic_error(status: int, message: str) -> Json:
    if ContextFull.PREFIX in message:
        message = f"{_too_long(message)}. {message}"
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": _shortened(message)}}


def _too_long(message: str) -> str:
    """Anthropic's words, on which Claude Code shortens its history or asks for a shorter answer."""
    if not (found := _LENGTHS.search(message)):
        return "prompt is too long"
    context, prompt, answer = map(int, found.groups())
    if prompt >= context:
        return f"prompt is too long: {prompt} tokens > {context - 1} maximum"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {answer} > {context}"


def _shortened(message: str) -> str:
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{message[:half]} ... {message[-half:]}" if len(message) > 2 * half else message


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
