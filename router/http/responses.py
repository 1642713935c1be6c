"""Dynamo answers `/v1/responses` as a chat, and drops any field that does not carry over."""

from router.http.chat_messages import Json, dicts_in
from router.http.prompt_format import PromptFormat
from router.http.tool_references import separate_references
from splitserve.errors import BadInput

_OBEYED = frozenset(
    {"model", "input", "instructions", "max_output_tokens", "temperature", "top_p", "text"}
    | {"tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options", "nvext"}
    | {"metadata", "user", "service_tier", "reasoning"}
)
_ITEMS = (None, "message", "reasoning")
_TOOL_ITEMS = ("function_call", "function_call_output")


def rewrite_responses_request(request: Json, prompts: PromptFormat) -> None:
    if request.get("include") == ["reasoning.encrypted_content"]:  # none is encrypted
        del request["include"]
    if isinstance(reasoning := request.get("reasoning"), dict):
        _check_reasoning(reasoning, prompts)
    for name, value in request.items():
        is_neutral = (
            value is False or value in ([], {}) or (name, value) == ("truncation", "disabled")
        )
        if not (name in _OBEYED or is_neutral):
            raise _refusal(name[:40])
    text = request["text"] if isinstance(request.get("text"), dict) else {}
    if text.get("verbosity") not in (None, "medium"):
        raise _refusal("text.verbosity")
    for item in dicts_in(request.get("input")):
        if item.get("type") not in _ITEMS + (_TOOL_ITEMS if prompts.shows_tools else ()):
            raise _refusal(f"input of type {str(item['type'])[:40]!r}")
    choice = request.get("tool_choice", "auto")
    if not (tools := dicts_in(request.get("tools"))) or choice == "none":
        return
    if not (prompts.shows_tools and prompts.parsers.tool_call):
        raise _refusal("with this model, tools")
    if choice == "required":
        separate_references(tools)
    has_format = text.get("format") not in (None, {"type": "text"})
    if choice == "auto" and (has_format or any(tool.get("strict") for tool in tools)):
        raise _refusal("tool_choice auto with a strict tool or text.format")


def _check_reasoning(reasoning: Json, prompts: PromptFormat) -> None:
    if reasoning.get("effort") and not prompts.reads_effort("reasoning_effort"):
        raise BadInput("reasoning.effort is not used by this model's chat template")


def _refusal(what: str) -> BadInput:
    return BadInput(f"{what} is not supported on /v1/responses; /v1/chat/completions does more")
