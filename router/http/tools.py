"""A chat request's tools: how the model is shown them, and what holds its calls to their schemas.

Dynamo renders tools through the chat template, parses calls, and turns a forced `tool_choice` into
a schema. It would drop the tools of a template that has none, and `strict` under `auto`.
"""

from router.http.chat_messages import Json, dicts_in, text_of
from router.http.prompt_format import PromptFormat
from router.http.tool_references import separate_references
from splitserve.errors import BadInput
from splitserve.parsers import CALL_CLOSE, CALL_OPEN, HERMES
from splitserve.plain_tools import call_begin, in_plain_text

GUIDED_FIELDS = frozenset({"guided_json", "guided_regex", "guided_choice", "guided_grammar"})


def rewrite_tools(request: Json, prompts: PromptFormat) -> Json | None:
    """Returns the structural tag that the answer must follow, if it needs one."""
    if request.get("tools") == []:
        del request["tools"]
    _narrow_to_allowed(request)
    functions = [tool.get("function") for tool in dicts_in(request.get("tools"))]
    choice, parser = request.get("tool_choice", "auto"), prompts.parsers.tool_call
    offered = dicts_in(functions) if choice != "none" else []
    if offered and choice == "auto":
        if parser is None:
            raise BadInput(
                "tools with tool_choice auto needs a parser for this model's calls: serve it with "
                "our router and --tool-call-parser"
            )
        if not prompts.shows_tools and parser != HERMES:
            raise BadInput(f"this model's chat template shows no tools in the format of {parser}")
    messages = dicts_in(request.get("messages"))
    if not prompts.shows_tools and messages == request.get("messages"):  # else Dynamo refuses them
        request["messages"] = in_plain_text(messages, offered, text_of)
    if choice == "required":
        separate_references(offered)
    return _structural_tag(request, offered, parser) if offered and choice == "auto" else None


def _narrow_to_allowed(request: Json) -> None:
    """Dynamo lacks the choice `allowed_tools`, which comes to the same as offering fewer."""
    match request.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            tools, names = dicts_in(request.get("tools")), {*map(_name_of, allowed)}
            if not names or not names <= {*map(_name_of, tools)}:
                raise BadInput("tool_choice.allowed_tools must name some of tools, and no others")
            request["tools"] = [tool for tool in tools if _name_of(tool) in names]
            request["tool_choice"] = mode


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _structural_tag(request: Json, functions: list[Json], parser: str | None) -> Json | None:
    """Text with calls in it. With `response_format`: calls, or else an answer in that format."""
    for name in request.keys() & GUIDED_FIELDS:
        raise BadInput(f"{name} would keep the model from calling tools: use response_format")
    schema = schema_of(request.get("response_format"))
    if schema is None and not any(each.get("strict") for each in functions):
        return None
    if parser != HERMES:
        raise BadInput(
            f"with the tool-call parser {parser}, tool_choice auto goes with neither "
            "response_format nor a strict tool: force a tool, or choose none"
        )
    tags = [
        {
            "type": "tag",
            "begin": call_begin(each.get("name")),
            "content": _json_of((each.get("strict") and each.get("parameters")) or None),
            "end": f"}}\n{CALL_CLOSE}",
        }
        for each in functions
    ]
    form = {
        "type": "triggered_tags",
        "triggers": [CALL_OPEN],
        "tags": tags,
        "at_least_one": schema is not None,
    }
    if schema is not None:
        form = {"type": "or", "elements": [_json_of(schema), form]}
    return {"type": "structural_tag", "format": form}


def schema_of(response_format: object) -> Json | None:
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    return None


def _json_of(schema: object) -> Json:
    return {"type": "json_schema", "json_schema": schema or {"type": "object"}}
