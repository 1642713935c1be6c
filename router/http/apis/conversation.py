"""Builds a chat's messages from the blocks or items in which other APIs tell a conversation."""

from typing import TypeVar

import msgspec

from router.http.chat_messages import Json
from splitserve.errors import BadInput

T = TypeVar("T")


def checked(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"this is invalid or not supported: {error}") from None


def taken(request: Json, *names: str) -> Json:
    """Removes the fields that mean the same in a chat, and are checked there."""
    return {name: request.pop(name) for name in names if name in request}


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {key: each for key, each in function.items() if each}}


class _Turn:
    def __init__(self, role: str, call_id: str | None = None) -> None:
        self.role, self.call_id = role, call_id
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Json] = []

    def message(self) -> Json:
        more = {
            "reasoning_content": "\n".join(self.thoughts),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        content = ("\n\n" if self.role == "system" else "\n").join(self.texts)
        return {"role": self.role, "content": content} | {k: v for k, v in more.items() if v}


class Conversation:
    """Neighbours of one role become one message, since some templates insist on taking turns."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        """Later instructions go in as the user's.

        Templates refuse a later system message, drop it, or move it to the front, where it would
        change the cached prefix.
        """
        if role in ("system", "developer"):
            role = "user" if self._turns and self._turns[-1].role != "system" else "system"
        self._turn(role).texts.append(text)

    def add_thought(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", call_id))
        self._turns[-1].texts.append(text)

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not (self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role))
        return self._turns[-1]
