"""A request to Anthropic's `/v1/messages`, as a chat."""

import contextlib
import json
from collections.abc import Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from router.http.apis.conversation import Conversation, checked, function_tool, taken
from router.http.chat_messages import Json
from router.http.prompt_format import PromptFormat
from splitserve.errors import BadInput

T = TypeVar("T")

_AS_IN_CHAT = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k")
_EXTENSIONS = ("priority", "cache_salt", "nvext")
# Claude Code opens its system prompt with this line, which differs between conversations.
_BILLING_LINE = "x-anthropic-billing-header:"


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only Anthropic's own models can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolFound(Struct, tag="tool_reference"):
    tool_name: str


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _ToolFound] | None = None


class _Tool(Struct):
    name: str
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[Json] | None = None


class _ToolNamed(Struct, tag="tool_reference"):
    name: str


class _ToolDefined(Struct, tag="tool_definition"):
    definition: _Tool


class _ToolAddition(Struct, tag="tool_addition"):
    tool: _ToolNamed | _ToolDefined


class _ToolRemoval(Struct, tag="tool_removal"):
    tool: _ToolNamed


_Block = (
    _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult | _ToolAddition | _ToolRemoval
)


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


class _Request(Struct, forbid_unknown_fields=True):
    messages: list[_Message]
    system: str | list[_Text] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    stop_sequences: list[str] = []
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    context_management: dict[Literal["edits"], list[Json]] = {}
    cache_control: Json | None = None  # every prefix is cached
    service_tier: Literal["auto", "standard_only"] = "auto"
    speed: Literal["standard"] = "standard"


def messages_as_chat(fields: Json, prompts: PromptFormat) -> Json:
    chat = taken(fields, *_AS_IN_CHAT, *_EXTENSIONS)
    request = checked(fields, _Request)
    for edit in request.context_management.get("edits", ()):
        if edit.get("keep") != "all":
            raise BadInput("context_management is not supported, unless its edits keep all")
    chat["messages"], tools = _messages_and_tools(request)
    chat |= _tool_fields(tools, request.tool_choice) | _thinking_fields(request, prompts)
    if form := request.output_config.format:
        named = {"name": "answer", "schema": form.schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": named}
    if request.metadata.user_id:
        chat["user"] = _end_user(request.metadata.user_id)
    if request.stop_sequences:
        chat["stop"] = request.stop_sequences
        chat["nvext"] = checked(chat.get("nvext", {}), Json) | {"extra_fields": ["stop_reason"]}
    return chat


def _messages_and_tools(request: _Request) -> tuple[list[Json], list[_Tool]]:
    """A deferred tool is offered once the conversation has named it."""
    conversation, tools = Conversation(), {tool.name: tool for tool in request.tools}
    offered = {name for name, tool in tools.items() if not tool.defer_loading}
    for part in _blocks(request.system):
        if text := part.text.partition("\n")[2] if _is_billing(part) else part.text:
            conversation.add_text("system", text)
    for message in request.messages:
        for block in _blocks(message.content):
            match block:
                case _Text(text):
                    conversation.add_text(message.role, text)
                case _Thinking(text):
                    conversation.add_thought(text)
                case _ToolUse(call_id, name, arguments):
                    conversation.add_call(call_id, name, json.dumps(arguments, ensure_ascii=False))
                case _ToolResult(call_id, content):
                    parts = _blocks(content or "")
                    offered |= {each.tool_name for each in parts if isinstance(each, _ToolFound)}
                    conversation.add_result(call_id, "\n".join(map(_result_text, parts)))
                case _ToolAddition(_ToolNamed(name)):
                    offered.add(name)
                case _ToolAddition(_ToolDefined(tool)):
                    tools[tool.name] = tool
                    offered.add(tool.name)
                case _ToolRemoval(_ToolNamed(name)):
                    offered.discard(name)
    return conversation.messages(), [tool for name, tool in tools.items() if name in offered]


def _blocks(content: str | list[T]) -> Sequence[T | _Text]:
    return [_Text(content)] if isinstance(content, str) else content


def _is_billing(part: _Text) -> bool:
    return part.text.startswith(_BILLING_LINE)


def _result_text(part: _Text | _ToolFound) -> str:
    return part.text if isinstance(part, _Text) else f"You can now call {part.tool_name}."


def _tool_fields(tools: list[_Tool], choice: _ToolChoice) -> Json:
    if not tools and choice.type in ("auto", "none"):
        return {}
    named = {"type": "function", "function": {"name": choice.name}}
    fields = {
        "tools": [*map(_function_of, tools)],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
    }
    return fields | ({"parallel_tool_calls": False} if choice.disable_parallel_tool_use else {})


def _function_of(tool: _Tool) -> Json:
    examples = (
        f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()
    )
    description = "\n".join(filter(None, [tool.description, *examples]))
    return function_tool(tool.name, description, tool.input_schema, bool(tool.strict))


def _thinking_fields(request: _Request, prompts: PromptFormat) -> Json:
    """Claude Code sends both to every model, so a template that has neither is no error."""
    fields: Json = {}
    if request.thinking and prompts.reads_effort("thinking"):
        fields["thinking"] = {
            "type": "disabled" if request.thinking.type == "disabled" else "enabled"
        }
    if request.output_config.effort and prompts.template_mentions("reasoning_effort"):
        fields["reasoning_effort"] = request.output_config.effort
    return fields


def _end_user(user_id: str) -> str:
    """Claude Code's is JSON that also names the session. One user's sessions share a cache."""
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        match msgspec.json.decode(user_id):
            case {"device_id": str(device), "account_uuid": str(account), "session_id": _} if (
                device
            ):
                return json.dumps([device, account])
    return user_id
