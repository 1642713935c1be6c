"""Tools, calls and results in Hermes's format, for a chat template that knows only `content`.

The router sends prompts in this form, and a workload's prompts are counted in it.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from splitserve.errors import BadInput
from splitserve.parsers import CALL_CLOSE, CALL_OPEN

Json = dict[str, Any]
TextOf = Callable[[Json], str]  # a message's content as one text
_INSTRUCTION = (
    "You can call these functions:\n{functions}\n\nTo call one, write\n"
    f'{CALL_OPEN}\n{{{{"name": <its name>, "arguments": <a JSON object>}}}}\n{CALL_CLOSE}\n\n'
)


def in_plain_text(messages: list[Json], functions: list[Json], text_of: TextOf) -> list[Json]:
    written: list[Json] = []
    for is_result, run in itertools.groupby(messages, lambda each: each.get("role") == "tool"):
        if is_result:  # one message, since some templates insist that the roles take turns
            results = (f"<tool_response>\n{text_of(each)}\n</tool_response>" for each in run)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += (_with_calls_as_text(dict(each), text_of) for each in run)
    if functions and written:
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
        if written[0].get("role") not in ("system", "developer", "user"):
            written.insert(0, {"role": "system", "content": ""})
        written[0]["content"] = _INSTRUCTION.format(functions=listed) + text_of(written[0])
    return written


def call_begin(name: object) -> str:
    return f'{CALL_OPEN}\n{{"name": {json.dumps(name)}, "arguments": '


def _with_calls_as_text(message: Json, text_of: TextOf) -> Json:
    if calls := message.pop("tool_calls", None):
        lines = [text_of(message), *map(_call_text, calls if isinstance(calls, list) else [0])]
        message["content"] = "\n".join(filter(None, lines))
    return message


def _call_text(call: object) -> str:
    match call:
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            return f"{call_begin(name)}{arguments}}}\n{CALL_CLOSE}"
    raise BadInput("each of a message's tool_calls needs a function's name and arguments, as text")
