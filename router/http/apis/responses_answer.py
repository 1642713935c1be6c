"""A chat's answer, as a response of OpenAI's or as its stream of events."""

import itertools
import time

import msgspec

from router.http.apis.answer import BlockAnswer, Call, Kind
from router.http.apis.responses import CUSTOM_INPUT, ToolName
from router.http.chat_messages import Json
from router.http.errors import openai_error

# A response repeats these fields of its request. The values are for those that were left out.
_REPEATED: Json = {
    **dict.fromkeys(("model", "instructions", "max_output_tokens", "reasoning", "user")),
    **dict.fromkeys(("previous_response_id", "prompt_cache_key", "safety_identifier")),
    **dict.fromkeys(("background", "store"), False),
    **dict.fromkeys(("temperature", "top_p"), 1.0),
    **dict.fromkeys(("tool_choice", "service_tier"), "auto"),
    "tools": [],
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "top_logprobs": 0,
    "truncation": "disabled",
}
_PART_TYPES = {"thought": "reasoning_text", "text": "output_text"}


def repeated_fields(request: Json) -> Json:
    """Encoded now, since a stream has them three times and the tools may be long."""
    return {
        name: msgspec.Raw(msgspec.json.encode(request.get(name, usual)))
        for name, usual in _REPEATED.items()
    }


class ResponsesAnswer(BlockAnswer):
    def __init__(self, repeated: Json, tools: dict[str, ToolName]) -> None:
        super().__init__()
        self._repeated, self._tools = repeated, tools
        self._created_at = int(time.time())
        self._output: list[Json] = []
        self._numbers = itertools.count()
        self._item_id = ""  # of the open item

    def begin(self) -> None:
        for what in ("created", "in_progress"):
            self._send(what, response=self._response("in_progress"))

    def open_block(self, kind: Kind) -> None:
        self._open("rs" if kind == "thought" else "msg", _item(kind, []))
        self._send_of_item("content_part.added", content_index=0, part=_part(kind, ""))

    def add_piece(self, kind: Kind, piece: str) -> None:
        self._send_of_item(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=piece, logprobs=[])

    def close_block(self, kind: Kind, text: str) -> None:
        self._send_of_item(f"{_PART_TYPES[kind]}.done", content_index=0, text=text, logprobs=[])
        self._send_of_item("content_part.done", content_index=0, part=_part(kind, text))
        is_cut = self.finish_reason == "length"
        self._close(_item(kind, [_part(kind, text)]), "incomplete" if is_cut else "completed")

    def add_call(self, call: Call, arguments: Json) -> None:
        tool = self._tools.get(call.name) or ToolName(call.name)
        kind, field, text = "function_call", "arguments", call.arguments
        if tool.is_custom:
            kind, field = "custom_tool_call", "input"
            text = given if isinstance(given := arguments.get(CUSTOM_INPUT), str) else text
        item = {"type": kind, "call_id": call.id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        self._open("ctc" if tool.is_custom else "fc", item | {field: ""})
        self._send_of_item(f"{kind}_{field}.delta", delta=text)
        self._send_of_item(f"{kind}_{field}.done", name=tool.name, **{field: text})
        self._close(item | {field: text}, "completed")

    def end(self) -> Json:
        usage, is_cut = self.usage, self.finish_reason == "length"
        num_reasoning = (usage.completion_tokens_details or {}).get("reasoning_tokens") or 0
        response = self._response("incomplete" if is_cut else "completed")
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.num_cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": num_reasoning},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        if self.nvext:
            response["nvext"] = self.nvext
        self._send(response["status"], response=response)
        return response

    def fail(self, status: int, message: str) -> None:
        """OpenAI's clients raise on the first event, and Codex acts on the second."""
        error = openai_error(status, message)["error"]
        cause = {"code": error["code"] or "server_error", "message": error["message"]}
        number = next(self._numbers)
        self.send(
            {"type": "error", "sequence_number": number, "param": None, "error": error} | cause
        )
        self._send("failed", response=self._response("failed") | {"error": cause})

    def _send(self, what: str, **fields: object) -> None:
        self.send({"type": f"response.{what}", "sequence_number": next(self._numbers), **fields})

    def _send_of_item(self, what: str, **fields: object) -> None:
        self._send(what, item_id=self._item_id, output_index=len(self._output), **fields)

    def _open(self, prefix: str, item: Json) -> None:
        self._item_id = f"{prefix}_{self.id}{len(self._output)}"
        item = item | {"id": self._item_id, "status": "in_progress"}
        self._send("output_item.added", output_index=len(self._output), item=item)

    def _close(self, item: Json, status: str) -> None:
        item = item | {"id": self._item_id, "status": status}
        self._send("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(("usage", "error", "incomplete_details", "completed_at")),
            **self._repeated,
        }


def _item(kind: Kind, content: list[Json]) -> Json:
    if kind == "thought":
        return {"type": "reasoning", "summary": [], "content": content}
    return {"type": "message", "role": "assistant", "content": content}


def _part(kind: Kind, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[kind], "text": text}
    return part if kind == "thought" else part | {"annotations": [], "logprobs": []}
