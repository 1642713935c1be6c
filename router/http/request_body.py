"""Check a request's JSON, and rewrite what OpenAI allows and Dynamo's frontend does not.

Dynamo refuses fields that it does not know, and the router refuses options that the engine lacks.
That leaves the fields that Dynamo accepts and then drops, which are refused here.
"""

from typing import Any

import msgspec

from router.http.prompt_format import PromptFormat
from splitserve.errors import BadInput

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_BYTES_PER_TOKEN = 64  # far more than text needs, even with every character escaped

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
# These only label a request, as `user` does, and Dynamo refuses them on one route or both.
_LABELS = ("safety_identifier", "prompt_cache_key")

Json = dict[str, Any]


def max_body_bytes(max_seq_len: int) -> int:
    """Tokenizing is slow, so a body that no prompt of legal length could fill is not read."""
    return 2**20 + max_seq_len * _BYTES_PER_TOKEN


def read_json(body: bytes) -> Json:
    """A field that is null counts as left out."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"the body is not a JSON object: {error}") from None
    return {key: value for key, value in fields.items() if value is not None}


async def rewrite(path: str, request: Json, prompts: PromptFormat) -> bytes:
    """The body for Dynamo. Values of the wrong type are left for it to name."""
    _refuse_dropped(path, request)
    if request.get("tools") and request.get("tool_choice") != "none" and not prompts.has_tool_calls:
        raise BadInput(
            "tools is not supported here: it needs our router, and a chat template with "
            "Hermes's format of tool calls"
        )
    for label in _LABELS:
        request.pop(label, None)
    if request.get("stop") == []:
        del request["stop"]
    if path == CHAT:
        _refuse_unused_by_template(request, prompts)
        for message in _dicts(request.get("messages")):
            _rewrite_message(message, prompts)
    elif path == COMPLETIONS:
        if "max_completion_tokens" in request:
            request["max_tokens"] = request.pop("max_completion_tokens")
        prompts.check_token_ids(request.get("prompt"))
        if request.pop("add_special_tokens", True) and "prompt" in request:
            request["prompt"] = await prompts.with_special_tokens(request["prompt"])
    return msgspec.json.encode(request)


def _refuse_dropped(path: str, request: Json) -> None:
    for name in request.keys() & _DROPPED:
        if request[name] and request[name] not in _DROPPED[name]:
            raise BadInput(f"{name} is not supported")
    if "web_search_options" in request:
        raise BadInput("web_search_options is not supported")
    if request.get("top_logprobs") and not request.get("logprobs"):
        raise BadInput("top_logprobs needs logprobs to be true")
    nvext = request["nvext"] if isinstance(request.get("nvext"), dict) else {}
    for name, value in nvext.items():
        is_obeyed = name in _NVEXT or (name == "use_raw_prompt" and path == COMPLETIONS)
        if not is_obeyed and value is not None and value is not False:
            raise BadInput(f"nvext.{name} is not supported; nvext takes {', '.join(_NVEXT)}")
    if request.get("stop") and (request.get("ignore_eos") or nvext.get("ignore_eos")):
        raise BadInput("stop is not supported together with ignore_eos")


def _refuse_unused_by_template(request: Json, prompts: PromptFormat) -> None:
    """These reach the model only as variables of its chat template."""
    for field in ("chat_template_kwargs", "chat_template_args"):
        for name in request[field] if isinstance(request.get(field), dict) else ():
            if not prompts.template_mentions(name):
                raise BadInput(f"{field}.{name} is not used by this model's chat template")
    for name in request.keys() & {"reasoning_effort", "thinking"}:
        if not (prompts.template_mentions(name) or prompts.template_mentions("thinking")):
            raise BadInput(f"{name} is not used by this model's chat template")


def _rewrite_message(message: Json, prompts: PromptFormat) -> None:
    if message.get("role") == "developer" and not prompts.template_mentions("developer"):
        message["role"] = "system"
    if message.get("content") is None:
        message["content"] = message.get("refusal") or ""
    for part in _dicts(message["content"]):
        if part.get("type") == "refusal":
            part.update(type="text", text=part.pop("refusal", ""))
        elif part.get("type") != "text":
            raise BadInput(f"content of type {str(part.get('type'))[:40]!r} is not supported")


def _dicts(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
