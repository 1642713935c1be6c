"""A request to OpenAI's `/v1/responses`, as a chat."""

import json
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from router.http.apis.conversation import Conversation, checked, function_tool, taken
from router.http.chat_messages import Json, dicts_in
from router.http.prompt_format import PromptFormat
from splitserve.errors import BadInput

_AS_IN_CHAT = (
    *("model", "stream", "stream_options", "temperature", "top_p", "parallel_tool_calls", "store"),
    *("user", "safety_identifier", "metadata", "client_metadata", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("priority", "cache_salt", "nvext"),
)
CUSTOM_INPUT = "input"  # a custom tool takes text, so the model sees a function of one string


class _Part(Struct):
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"]
    text: str = ""
    refusal: str = ""


class _Message(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Custom(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: dict[str, str] | None = None


class _Namespace(Struct, tag="namespace"):
    name: Annotated[str, msgspec.Meta(max_length=128)]  # it is repeated in each tool's name
    tools: list[_Function | _Custom]
    description: str | None = None


class _WebSearch(Struct, tag="web_search"):
    """Codex offers it to every model. Beside other tools, it is one that is never called."""


class _Named(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Allowed(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _TextOptions(Struct, forbid_unknown_fields=True):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(Struct):
    effort: str | None = None


class _Request(Struct, forbid_unknown_fields=True):
    input: str | list[_Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _CustomOutput]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[_Function | _Custom | _Namespace | _WebSearch] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = msgspec.field(default_factory=_ReasoningOptions)
    include: list[Literal["reasoning.encrypted_content"]] = []  # none is encrypted
    truncation: Literal["disabled"] = "disabled"


class ToolName(Struct, frozen=True):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def responses_as_chat(fields: Json, prompts: PromptFormat) -> tuple[Json, dict[str, ToolName]]:
    """Also returns each tool, by the name that the model sees."""
    chat = taken(fields, *_AS_IN_CHAT)
    for item in dicts_in(fields.get("input")):
        item["type"] = item.get("type") or "message"
    asking = {
        name: value
        for name, value in fields.items()
        if not (value is False or value in ([], {})) or name in _Request.__struct_fields__
    }
    request = checked(asking, _Request)
    chat["messages"] = _messages(request)
    tools, names = _tools(request)
    if tools or request.tool_choice not in ("auto", "none"):
        chat |= {"tools": tools, "tool_choice": _tool_choice(request.tool_choice)}
    if request.max_output_tokens is not None:
        chat["max_tokens"] = request.max_output_tokens
    if request.reasoning.effort:
        if not prompts.reads_effort("reasoning_effort"):
            raise BadInput("reasoning.effort is not used by this model's chat template")
        chat["reasoning_effort"] = request.reasoning.effort
    match request.text.format:
        case {"type": "json_schema", **named}:
            chat["response_format"] = {"type": "json_schema", "json_schema": named}
        case dict(form):
            chat["response_format"] = form
    return chat, names


def _messages(request: _Request) -> list[Json]:
    conversation = Conversation()
    if request.instructions:
        conversation.add_text("system", request.instructions)
    items = [_Message("user", request.input)] if isinstance(request.input, str) else request.input
    for item in items:
        match item:
            case _Message(role, content):
                conversation.add_text(role, _text_of(content))
            case _Reasoning(content, summary):
                conversation.add_thought(_text_of(content or summary or ""))
            case _FunctionCall(call_id, name, arguments, namespace):
                conversation.add_call(call_id, _full_name(namespace, name), arguments)
            case _CustomCall(call_id, name, text, namespace):
                arguments = json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)
                conversation.add_call(call_id, _full_name(namespace, name), arguments)
            case _Output(call_id, output):
                conversation.add_result(call_id, _text_of(output))
    return conversation.messages()


def _text_of(content: str | list[_Part]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tools(request: _Request) -> tuple[list[Json], dict[str, ToolName]]:
    tools, names = [], {}
    for entry in request.tools:
        if isinstance(entry, _WebSearch):
            continue
        group = entry if isinstance(entry, _Namespace) else _Namespace("", [entry])
        for place, tool in enumerate(group.tools):
            if (name := _full_name(group.name, tool.name)) in names:
                raise BadInput(f"two of tools have the name {name}")
            names[name] = ToolName(tool.name, group.name or None, isinstance(tool, _Custom))
            tools.append(_function_of(tool, name, None if place else group.description))
    if not tools and _WebSearch() in request.tools:
        raise BadInput("the tool web_search is not supported")
    return tools, names


def _function_of(tool: _Function | _Custom, name: str, preface: str | None) -> Json:
    description = "\n".join(filter(None, [preface, tool.description]))
    if isinstance(tool, _Function):
        return function_tool(name, description, tool.parameters, bool(tool.strict))
    text = {"type": "string"}
    match tool.format:
        case {"syntax": syntax, "definition": definition}:
            text["description"] = f"Text that follows this {syntax} grammar:\n{definition}"
    schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return function_tool(name, description, schema | {"additionalProperties": False}, False)


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return _chosen(checked(choice, _Named))
    allowed = checked(choice, _Allowed)
    narrowed = {"mode": allowed.mode, "tools": [*map(_chosen, allowed.tools)]}
    return {"type": "allowed_tools", "allowed_tools": narrowed}


def _chosen(tool: _Named) -> Json:
    return {"type": "function", "function": {"name": _full_name(tool.namespace, tool.name)}}
