"""Counts of tokens, and `/tokenize` and `/detokenize` with vLLM's fields.

Only Dynamo knows how it renders a chat. So it gets the chat, and our router ends that at once.
"""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Struct

from router.http.apis.conversation import checked, taken
from router.http.chat_messages import Json
from router.http.prompt_format import PromptFormat
from router.http.relay import Translation
from splitserve.errors import BadInput

_AS_IN_CHAT = (
    *("messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)


class _Tokenize(Struct, forbid_unknown_fields=True):
    model: str
    return_token_strs: bool = False


class _TokenizePrompt(_Tokenize, kw_only=True):
    prompt: str
    add_special_tokens: bool = True


class _Detokenize(Struct, forbid_unknown_fields=True):
    model: str
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class Count(Translation):
    """`report` makes the answer from the prompt's token ids."""

    def __init__(self, report: Callable[[list[int]], Json]) -> None:
        self._report = report

    def whole(self, answer: bytes) -> bytes:
        token_ids = msgspec.json.decode(answer)["nvext"]["prompt_token_ids"]
        return msgspec.json.encode(self._report(token_ids))


def ask_only_for_prompt(chat: Json) -> None:
    chat.pop("stream_options", None)
    chat |= {"stream": False, "max_tokens": 1, "nvext": {"extra_fields": ["prompt_token_ids"]}}


class Tokenizing:
    def __init__(self, prompts: PromptFormat, max_seq_len: int) -> None:
        self._prompts = prompts
        self._max_seq_len = max_seq_len

    def tokenize_prompt(self, fields: Json) -> Json:
        request = checked(fields, _TokenizePrompt)
        token_ids = self._prompts.encode(request.prompt, request.add_special_tokens)
        return self._tokenized(request, token_ids)

    def tokenize_chat(self, fields: Json) -> tuple[Json, Count]:
        chat = taken(fields, *_AS_IN_CHAT)
        if fields.pop("add_special_tokens", False):
            raise BadInput("add_special_tokens does not go with messages: the template adds them")
        request = checked(fields, _Tokenize)
        return chat | {"model": request.model}, Count(lambda ids: self._tokenized(request, ids))

    def detokenize(self, fields: Json) -> Json:
        token_ids = checked(fields, _Detokenize).tokens
        self._prompts.check_token_ids(token_ids)
        return {"prompt": self._prompts.decode(token_ids)}

    def _tokenized(self, request: _Tokenize, token_ids: list[int]) -> Json:
        return {
            "count": len(token_ids),
            "max_model_len": self._max_seq_len,
            "tokens": token_ids,
            "token_strs": self._prompts.spell(token_ids) if request.return_token_strs else None,
        }
