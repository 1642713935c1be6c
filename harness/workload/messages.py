"""Messages and tools in the forms of ShareGPT, Anthropic and the Responses API, as OpenAI's."""

import json
from typing import Any

from harness.workload.columns import plain_name
from splitserve.files import check_depth

Json = dict[str, Any]

_ROLES = {
    spelling: spellings[0]
    for spellings in (
        ("system", "developer"),
        ("user", "human", "prompter"),
        ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "functioncall"),
        ("tool", "function", "ipython", "observation"),
    )
    for spelling in spellings
}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")  # most templates leave earlier ones out
_NO_MESSAGE = "each message needs a role, and content that is text"


def chat_of(items: list[Any]) -> list[Json]:
    """Raises ValueError with the cause. A call's arguments are JSON text."""
    chat: list[Json] = []
    for item in items:
        keys = {str(k).lower(): v for k, v in item.items()} if isinstance(item, dict) else {}
        role, content = keys.get("role", keys.get("from")), keys.get("content", keys.get("value"))
        calls = keys.get("tool_calls")
        if role is None and "type" in keys:  # an item of the Responses API is like a part
            _add_parts(chat, "assistant", [keys], joins=True)
            continue
        if content is None and (calls is not None or role == "assistant"):
            content = ""
        if not isinstance(role, str) or not isinstance(content, str | list):
            raise ValueError(_NO_MESSAGE)
        if plain_name(role) not in _ROLES:
            known = ", ".join(dict.fromkeys(_ROLES.values()))
            raise ValueError(f"the role {role[:40]!r} is none of {known}")
        parts = content if isinstance(content, list) else [content]
        if isinstance(calls, list):
            check_depth(calls)
            parts = [*parts, *(_as_part(call) for call in calls)]
        _add_parts(chat, _ROLES[plain_name(role)], parts or [""], joins=False)
        if keys.get("tool_call_id") and chat:
            chat[-1]["tool_call_id"] = _json_text(keys["tool_call_id"])
    return chat


def text_in(content: Any) -> str:
    parts = content if isinstance(content, list) else [content or ""]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(_NO_MESSAGE)
    return "\n".join(map(str, texts))


def tools_of(items: list[Any]) -> list[Json]:
    """What is no function, such as a provider's own search, adds nothing to our prompts."""
    check_depth(items)
    functions = []
    for tool in json.loads(json.dumps(items, default=str, skipkeys=True)):
        match tool:
            case {"function": dict(function)}:
                functions.append(function)
            case {"name": name}:
                schema = tool.get("parameters") or tool.get("input_schema")
                given = {"description": tool.get("description"), "parameters": schema}
                functions.append({"name": name} | {k: v for k, v in given.items() if v})
    return [{"type": "function", "function": function} for function in functions]


def _add_parts(chat: list[Json], role: str, parts: list[Any], *, joins: bool) -> None:
    texts, calls = [], []
    for part in parts:
        match part:
            case {"type": "tool_use" | "function_call", "name": str(name)}:
                arguments = _json_text(part.get("arguments", part.get("input")) or {})
                function = {"name": name, "arguments": arguments}
                call_id = _json_text(part.get("call_id", part.get("id", "")))
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "tool_result" | "function_call_output"}:
                call_id = _json_text(part.get("call_id", part.get("tool_use_id", "")))
                result = text_in(part.get("output", part.get("content")))
                chat.append({"role": "tool", "content": result, "tool_call_id": call_id})
            case {"type": kind} if kind in _THOUGHTS:
                pass
            case _:
                texts.append(part)
    if not texts and not calls:
        return
    if not (joins and calls and chat and chat[-1]["role"] == role):
        chat.append({"role": role, "content": text_in(texts)})
    if calls:
        chat[-1].setdefault("tool_calls", []).extend(calls)


def _as_part(call: Any) -> Json:
    match call:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            return {**function, "type": "function_call", "id": call.get("id", "")}
    raise ValueError("each of its tool_calls needs a function's name")


def _json_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    check_depth(value)
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
