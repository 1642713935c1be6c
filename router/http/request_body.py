"""Check a request's JSON, and rewrite what OpenAI allows and Dynamo's frontend does not.

Dynamo refuses fields that it does not know, and the router refuses options that the engine lacks.
That leaves the fields that Dynamo accepts and then drops, which are refused here.
"""

from typing import Annotated, Any

import msgspec

from router.gate_note import NO_LIMIT, PREFIX, GateNote
from router.http.chat_messages import Json, dicts_in, rewrite_message
from router.http.prompt_format import PromptFormat
from router.http.routes import CHAT, COMPLETIONS
from router.http.tools import GUIDED_FIELDS, rewrite_tools, schema_of
from splitserve.errors import BadInput

# Each dropped field, with the values besides empty ones that ask for nothing.
_DROPPED: dict[str, tuple[object, ...]] = {
    "logit_bias": (),
    "suffix": (),
    "prediction": (),
    "audio": (),
    "modalities": (["text"],),
    "store": (),
    "service_tier": ("auto", "default"),
    "mm_processor_kwargs": (),
    "media_io_kwargs": (),
    "guided_decoding_backend": (),
    "guided_whitespace_pattern": (),
}
_NVEXT = ("extra_fields", "annotations", "ignore_eos", "token_data", "cache_salt")
# Fields that Dynamo refuses, with the values at which they change no answer. None listed: any.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "safety_identifier": (),
    "prompt_cache_key": (),
    "client_metadata": (),
    "prompt_cache_retention": ("in_memory",),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "verbosity": ("medium",),
    "stop": ([], ""),
    "functions": ([],),
}

_Priority = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _AgentHints(msgspec.Struct, forbid_unknown_fields=True):
    priority: _Priority | None = None
    strict_priority: Annotated[int, msgspec.Meta(ge=0, lt=2**29)] | None = None


def read_json(body: bytes) -> Json:
    """A field that is null counts as left out."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"the body is not a JSON object: {error}") from None
    return {key: value for key, value in fields.items() if value is not None}


def rewrite(
    path: str, request: Json, prompts: PromptFormat, tenant: str = "", *, only_counts: bool = False
) -> bytes:
    """The body for Dynamo. Values of the wrong type are left for it to name."""
    priority = _take_priority(request) if prompts.is_our_router else 0
    _refuse_dropped(path, request)
    _respell(request)
    structural_tag = None
    if path == CHAT:
        _refuse_unused_by_template(request, prompts)
        if request.get("logprobs"):
            request.setdefault("top_logprobs", 0)  # Dynamo's default is 1
        for message in dicts_in(request.get("messages")):
            rewrite_message(message, prompts)
        structural_tag = rewrite_tools(request, prompts)
    else:
        if "max_completion_tokens" in request:
            request["max_tokens"] = request.pop("max_completion_tokens")
        if schema := schema_of(request.get("response_format")):
            request["guided_json"] = schema
        if schema or request.get("response_format") == {"type": "text"}:
            del request["response_format"]
        prompts.check_token_ids(request.get("prompt"))
        if request.pop("add_special_tokens", True) and "prompt" in request:
            request["prompt"] = prompts.with_special_tokens(request["prompt"])
    if prompts.is_our_router:
        begun = GateNote(
            structural_tag=structural_tag, tenant=tenant, priority=priority, only_counts=only_counts
        )
        _add_note(path, request, begun)
    return msgspec.json.encode(request)


def _take_priority(request: Json) -> int:
    """vLLM serves the lowest `priority` first. Dynamo serves the highest, strict ones first."""
    nvext = request["nvext"] if isinstance(request.get("nvext"), dict) else {}
    try:
        hints = msgspec.convert(nvext.pop("agent_hints", None) or {}, _AgentHints)
    except msgspec.ValidationError as error:
        raise BadInput(f"nvext.agent_hints: {error}") from None
    try:
        lowest_first = msgspec.convert(request.pop("priority", 0), _Priority)
    except msgspec.ValidationError as error:
        raise BadInput(f"priority: {error}") from None
    return (hints.strict_priority or 0) * 2**33 + (hints.priority or 0) - lowest_first


def _respell(request: Json) -> None:
    """Dynamo refuses these, though they ask for nothing or for something that it has."""
    for name in request.keys() & _NO_EFFECT:
        if not _NO_EFFECT[name] or request[name] in _NO_EFFECT[name]:
            del request[name]
    has_choices = isinstance(request.get("n"), int) and request["n"] > 1
    if has_choices and request.get("temperature") == 0:
        request |= {"temperature": 1, "top_k": 1}
    if request.get("top_p") == 0:
        request |= {"top_p": 1, "top_k": 1}
    if isinstance(request.get("guided_json"), str):
        try:
            request["guided_json"] = msgspec.json.decode(request["guided_json"])
        except (msgspec.MsgspecError, RecursionError) as error:
            raise BadInput(f"guided_json is not JSON: {error}") from None
    match request.get("response_format"):
        case {"type": "json_schema", "json_schema": dict(named)} if not named.get("schema"):
            named["schema"] = {"type": "object"}


def _add_note(path: str, request: Json, begun: GateNote) -> None:
    limit = "max_completion_tokens" if "max_completion_tokens" in request else "max_tokens"
    is_unlimited = limit not in request
    max_tokens = request.setdefault(limit, NO_LIMIT)
    closes_thought = path != COMPLETIONS and _is_guided(request)
    note = msgspec.structs.replace(
        begun,
        max_tokens=max_tokens,
        is_unlimited=is_unlimited,
        closes_thought=closes_thought,
        may_call=bool(request.get("tools")) and request.get("tool_choice", "auto") == "auto",
        num_choices=_num_choices(request),
        is_streamed=request.get("stream") is True,
    )
    if isinstance(nvext := request.setdefault("nvext", {}), dict):
        nvext["annotations"] = [*(nvext.get("annotations") or ()), note.annotation()]


def _num_choices(request: Json) -> int:
    count, prompt = request.get("n"), request.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    num_prompts = len(request["prompt"]) if is_batch else 1
    return num_prompts * (max(count, 1) if isinstance(count, int) else 1)


def _is_guided(request: Json) -> bool:
    """Whether a grammar holds from the answer's first token on."""
    is_forced = request.get("tool_choice", "auto") not in ("auto", "none")
    has_format = schema_of(request.get("response_format")) is not None
    return is_forced or has_format or not request.keys().isdisjoint(GUIDED_FIELDS)


def _refuse_dropped(path: str, request: Json) -> None:
    for name in request.keys() & _DROPPED:
        if request[name] and request[name] not in _DROPPED[name]:
            raise BadInput(f"{name} is not supported")
    if "web_search_options" in request:
        raise BadInput("web_search_options is not supported")
    if request.get("functions") or "function_call" in request:
        raise BadInput("functions and function_call are not supported: use tools and tool_choice")
    match request.get("stream_options"):
        case {"include_obfuscation": True}:
            raise BadInput("stream_options.include_obfuscation is not supported")
    if request.get("guided_choice") == []:
        raise BadInput("guided_choice is empty")
    if request.get("top_logprobs") and not request.get("logprobs"):
        raise BadInput("top_logprobs needs logprobs to be true")
    nvext = request["nvext"] if isinstance(request.get("nvext"), dict) else {}
    for name, value in nvext.items():
        is_obeyed = name in _NVEXT or (name == "use_raw_prompt" and path == COMPLETIONS)
        if not is_obeyed and value is not None and value is not False:
            raise BadInput(f"nvext.{name} is not supported; nvext takes {', '.join(_NVEXT)}")
    annotations = nvext.get("annotations") or []
    if not isinstance(annotations, list) or any(str(a).startswith(PREFIX) for a in annotations):
        raise BadInput(f"nvext.annotations must be a list, of which none begins with {PREFIX}")
    for name in ("stop", "stop_token_ids"):
        if request.get(name) and (request.get("ignore_eos") or nvext.get("ignore_eos")):
            raise BadInput(f"{name} is not supported together with ignore_eos")


def _refuse_unused_by_template(request: Json, prompts: PromptFormat) -> None:
    """These reach the model only as variables of its chat template."""
    for field in ("chat_template_kwargs", "chat_template_args"):
        for name in request[field] if isinstance(request.get(field), dict) else ():
            if not prompts.template_mentions(name):
                raise BadInput(f"{field}.{name} is not used by this model's chat template")
    for name in request.keys() & {"reasoning_effort", "thinking"}:
        if not prompts.reads_effort(name):
            raise BadInput(f"{name} is not used by this model's chat template")
