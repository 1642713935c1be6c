"""A chat's answer, as a message of Anthropic's or as its stream of events."""

from router.http.apis.answer import BlockAnswer, Call, Kind
from router.http.chat_messages import Json
from router.http.errors import anthropic_error

_TYPES = {"thought": "thinking", "text": "text"}
_SIGNATURE = "unsigned"  # clients expect one, and send it back


class MessagesAnswer(BlockAnswer):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model
        self._content: list[Json] = []

    def begin(self) -> None:
        self.send({"type": "message_start", "message": self._message() | {"content": []}})

    def open_block(self, kind: Kind) -> None:
        self._send_of_block("start", content_block=_block(kind, "", signature=""))

    def add_piece(self, kind: Kind, piece: str) -> None:
        self._send_of_block("delta", delta={"type": f"{_TYPES[kind]}_delta", _TYPES[kind]: piece})

    def close_block(self, kind: Kind, text: str) -> None:
        if kind == "thought":
            self._send_of_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        self._close(_block(kind, text, _SIGNATURE))

    def add_call(self, call: Call, arguments: Json) -> None:
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        self._send_of_block("start", content_block=block | {"input": {}})
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        self._send_of_block("delta", delta=delta)
        self._close(block | {"input": arguments})

    def end(self) -> Json:
        stop = {"stop_reason": "end_turn", "stop_sequence": None}
        if self.finish_reason == "length":
            stop["stop_reason"] = "max_tokens"
        elif self.has_calls:
            stop["stop_reason"] = "tool_use"
        elif isinstance(sequence := self.nvext.get("stop_reason"), str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        message = self._message() | stop
        self.send({"type": "message_delta", "delta": stop, "usage": message["usage"]})
        self.send({"type": "message_stop"})
        return message

    def fail(self, status: int, message: str) -> None:
        self.send(anthropic_error(status, message))

    def keep_alive(self) -> bytes:
        return b'event: ping\ndata: {"type":"ping"}\n\n'

    def _send_of_block(self, what: str, **fields: Json) -> None:
        self.send({"type": f"content_block_{what}", "index": len(self._content), **fields})

    def _close(self, block: Json) -> None:
        self._send_of_block("stop")
        self._content.append(block)

    def _message(self) -> Json:
        """Unlike OpenAI's, this API's `input_tokens` leave out the cached ones."""
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": self.usage.prompt_tokens - self.usage.num_cached,
                "cache_read_input_tokens": self.usage.num_cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.usage.completion_tokens,
            },
        }


def _block(kind: Kind, text: str, signature: str) -> Json:
    block = {"type": _TYPES[kind], _TYPES[kind]: text}
    return block | {"signature": signature} if kind == "thought" else block
