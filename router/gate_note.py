"""What the gate tells our router about a request, in an annotation that Dynamo passes on."""

from typing import Any

import msgspec

from splitserve.runtime.dynamo_adapter import Body

PREFIX = "splitserve:"
NO_LIMIT = 2**20  # the largest `max_tokens` that Dynamo takes
# Text that the router adds to an answer and the gate removes: see `router/call_guard.py`. No JSON
# may hold the control character, and the noncharacter before it is never in real text.
MARK = "\ufdd0\x00"


class GateNote(msgspec.Struct, frozen=True, omit_defaults=True):
    # As Dynamo got it. When a router dies, Dynamo sends the next one the answer so far as part of
    # the prompt, and only a smaller `max_tokens` shows how long that part is. Penalties and
    # usage depend on it.
    max_tokens: int | None = None
    is_unlimited: bool = False  # the client set none, and Dynamo got `NO_LIMIT`
    # A constraint that Dynamo's request has no field for, in XGrammar's format.
    structural_tag: dict[str, Any] | None = None
    closes_thought: bool = False  # see `router/thoughts.py`
    may_call: bool = False  # it has tools, and the model chooses whether to call one
    num_choices: int = 1  # `n` times the prompts
    is_streamed: bool = False
    only_counts: bool = False  # the client wants the prompt's tokens, and no answer
    tenant: str = ""
    priority: int = 0  # the highest goes first

    def annotation(self) -> str:
        return PREFIX + msgspec.json.encode(self).decode()


_NO_NOTE = GateNote()


def apply_gate_note(body: Body) -> GateNote:
    """Move what the note says into the request's own fields."""
    annotations = body.get("annotations")
    if not (annotations and annotations[-1].startswith(PREFIX)):
        return _NO_NOTE
    note = msgspec.json.decode(annotations.pop().removeprefix(PREFIX), type=GateNote)
    body["tenant"], body["priority"] = note.tenant, note.priority
    if note.num_choices > 1:
        body["num_choices"] = note.num_choices
    if note.structural_tag:
        body["sampling_options"]["guided_decoding"] = {"structural_tag": note.structural_tag}
    if note.max_tokens:
        stops = body["stop_conditions"]
        body["num_answered"] = note.max_tokens - stops["max_tokens"]
        if note.is_unlimited:
            stops["max_tokens"] = None
    return note
