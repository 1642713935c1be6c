"""A chat's messages, from every form that OpenAI's clients send to those that Dynamo renders."""

from typing import Any

from router.http.prompt_format import PromptFormat
from splitserve.errors import BadInput

Json = dict[str, Any]


def rewrite_message(message: Json, prompts: PromptFormat) -> None:
    if message.get("role") == "developer" and not prompts.template_mentions("developer"):
        message["role"] = "system"
    if message.get("audio"):
        raise BadInput("a message's audio is not supported")
    _rewrite_calls(message)
    if message.get("content") in (None, "", []):
        message["content"] = message.get("refusal") or ""
    for part in dicts_in(message["content"]):
        if part.get("type") == "refusal":
            part.update(type="text", text=part.pop("refusal", ""))
        elif part.get("type") != "text":
            raise BadInput(f"content of type {str(part.get('type'))[:40]!r} is not supported")


def _rewrite_calls(message: Json) -> None:
    """Templates know `function_call` and the role `function` only by their newer names."""
    if isinstance(call := message.pop("function_call", None), dict):
        message["tool_calls"] = [{"id": call.get("name"), "type": "function", "function": call}]
    if message.get("role") == "function":
        message.update(role="tool", tool_call_id=message.get("name"))
    if not message.get("tool_calls"):  # some templates ask only whether the key is there
        message.pop("tool_calls", None)
    functions = [each.get("function") for each in dicts_in(message.get("tool_calls"))]
    for function in dicts_in(functions):
        function["arguments"] = function.get("arguments") or "{}"


def text_of(message: Json) -> str:
    """Parts are joined as Dynamo joins them."""
    content = message["content"]
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput("a message's content must be text, or a list of text parts")
    return "\n".join(map(str, texts))


def dicts_in(value: object) -> list[Json]:
    """Whatever else is there is left for Dynamo to refuse."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
