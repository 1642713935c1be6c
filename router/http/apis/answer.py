"""Reads a chat's answer, whole or streamed, as the blocks in which other APIs tell it."""

import abc
import contextlib
from collections import defaultdict
from typing import Literal

import msgspec

from router.http.chat_messages import Json
from router.http.relay import Translation
from splitserve.errors import Overloaded

Kind = Literal["thought", "text"]
# With usage in every chunk, a stream can begin with the prompt's true length.
STREAM_OPTIONS = {"include_usage": True, "continuous_usage_stats": True}


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPart(msgspec.Struct):
    function: _Function | None = None
    id: str | None = None
    index: int | None = None  # only in a stream


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallPart] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: Json | None = None
    completion_tokens_details: Json | None = None

    @property
    def num_cached(self) -> int:
        return (self.prompt_tokens_details or {}).get("cached_tokens") or 0


class _Chunk(msgspec.Struct):
    id: str = ""
    choices: list[_Choice] = []
    usage: Usage | None = None
    nvext: Json | None = None
    error: Json | None = None


class Call(msgspec.Struct):
    id: str = ""
    name: str = ""
    arguments: str = ""


_read_chunk = msgspec.json.Decoder(_Chunk).decode


class BlockAnswer(Translation, abc.ABC):
    """A call is held until its arguments are whole, since clients would complete a cut one."""

    def __init__(self) -> None:
        self.id = self.finish_reason = ""
        self.usage = Usage()
        self.nvext: Json = {}
        self.has_calls = False
        self._kind: Kind | None = None  # of the open block
        self._pieces: list[str] = []
        self._blank = ""  # white space, which opens no block by itself
        self._calls: defaultdict[int, Call] = defaultdict(Call)
        self._unsent: list[Json] = []
        self._has_ended = False

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def open_block(self, kind: Kind) -> None: ...

    @abc.abstractmethod
    def add_piece(self, kind: Kind, piece: str) -> None: ...

    @abc.abstractmethod
    def close_block(self, kind: Kind, text: str) -> None: ...

    @abc.abstractmethod
    def add_call(self, call: Call, arguments: Json) -> None: ...

    @abc.abstractmethod
    def end(self) -> Json:
        """Returns the whole answer."""

    @abc.abstractmethod
    def fail(self, status: int, message: str) -> None: ...

    def keep_alive(self) -> bytes:
        return b":\n\n"

    def send(self, event: Json) -> None:
        self._unsent.append(event)

    def whole(self, answer: bytes) -> bytes:
        self._read(_read_chunk(answer))
        return msgspec.json.encode(self._finish())

    def events(self, events: bytes) -> bytes:
        for line in events.split(b"\n"):
            if self._has_ended or not line.startswith(b"data: "):
                continue
            if line != b"data: [DONE]":
                self._read(_read_chunk(line[6:]))
            elif self.finish_reason:
                self._finish()
            else:
                return self.cut("the answer broke off: send the request again")
        return self._take_unsent() or (self.keep_alive() if events and not self._has_ended else b"")

    def cut(self, message: str) -> bytes:
        self._fail(503, message)
        return self._take_unsent()

    def _read(self, chunk: _Chunk) -> None:
        if chunk.error:
            status, message = chunk.error.get("code"), str(chunk.error.get("message"))
            if message.startswith(Overloaded.PREFIX):  # after a long wait in the queue
                status = 429
            self._fail(status if isinstance(status, int) else 500, message)
            return
        self.usage = chunk.usage or self.usage
        self.nvext |= chunk.nvext or {}
        if not self.id:
            self.id = chunk.id.removeprefix("chatcmpl-").replace("-", "")
            self.begin()
        for choice in chunk.choices:
            self.finish_reason = choice.finish_reason or self.finish_reason
            if delta := choice.delta or choice.message:
                if delta.reasoning_content:
                    self._write("thought", delta.reasoning_content)
                if delta.content:
                    self._write("text", delta.content)
                for place, part in enumerate(delta.tool_calls or ()):
                    self._read_call(place if part.index is None else part.index, part)

    def _write(self, kind: Kind, piece: str) -> None:
        if kind != self._kind:
            piece, self._blank = self._blank + piece, ""
            if piece.isspace():
                self._blank = piece if kind == "text" else ""
                return
            self._switch_to(kind)
        self._pieces.append(piece)
        self.add_piece(kind, piece)

    def _switch_to(self, kind: Kind | None) -> None:
        if self._kind:
            self.close_block(self._kind, "".join(self._pieces))
        self._kind, self._pieces = kind, []
        if kind:
            self.open_block(kind)

    def _read_call(self, index: int, part: _CallPart) -> None:
        call, function = self._calls[index], part.function or _Function()
        call.id, call.name = call.id or part.id or "", call.name or function.name or ""
        call.arguments += function.arguments or ""
        if (function.arguments or "").rstrip().endswith("}"):
            with contextlib.suppress(msgspec.MsgspecError, RecursionError):
                arguments = msgspec.json.decode(call.arguments, type=Json)
                self._switch_to(None)
                self.has_calls, self._blank = True, ""
                self.add_call(self._calls.pop(index), arguments)

    def _finish(self) -> Json:
        if self._blank and not self.has_calls:
            self._switch_to("text")
            self._write("text", self._blank)
        self._switch_to(None)
        self._has_ended = True
        return self.end()

    def _fail(self, status: int, message: str) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.fail(status, message)

    def _take_unsent(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each))
            for each in unsent
        )
