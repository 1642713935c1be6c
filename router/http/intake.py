"""From the body that a client posted to the request that Dynamo gets, or to the answer itself."""

import msgspec

from router.http import limits, routes
from router.http.apis.answer import STREAM_OPTIONS
from router.http.apis.conversation import checked
from router.http.apis.messages import messages_as_chat
from router.http.apis.messages_answer import MessagesAnswer
from router.http.apis.responses import responses_as_chat
from router.http.apis.responses_answer import ResponsesAnswer, repeated_fields
from router.http.apis.tokens import Count, Tokenizing, ask_only_for_prompt
from router.http.chat_messages import Json
from router.http.errors import Refusal
from router.http.prompt_format import PromptFormat
from router.http.relay import Translation
from router.http.request_body import read_json, rewrite
from router.http.tenants import Tenants
from splitserve.errors import BadInput


class Forwarded(msgspec.Struct, frozen=True):
    target: str
    body: bytes = b""
    translation: Translation = Translation()
    is_ours: bool = False  # it names our model


class Intake:
    def __init__(
        self, model: str, prompts: PromptFormat, max_seq_len: int, tenants: Tenants
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._max_seq_len = max_seq_len
        self._tenants = tenants
        self._tokenizing = Tokenizing(prompts, max_seq_len)

    def prepare(self, path: str, body: bytes, tenant: str) -> Forwarded | bytes:
        limits.check_values(body, self._max_seq_len)
        fields = read_json(body)
        limits.check_lists(fields)
        limits.check_text(fields, len(body), self._prompts, self._max_seq_len)
        if path in (routes.TOKENIZE, routes.DETOKENIZE):
            if fields.setdefault("model", self._model) != self._model:
                raise self.unknown_model("Model not found")
            if path == routes.DETOKENIZE:
                return msgspec.json.encode(self._tokenizing.detokenize(fields))
            if "messages" not in fields:
                return msgspec.json.encode(self._tokenizing.tokenize_prompt(fields))
        try:
            return self._forwarded(path, fields, tenant)
        except RecursionError:
            raise BadInput("the body is nested too deeply") from None

    def unknown_model(self, message: str) -> Refusal:
        return Refusal(404, f"{message}: this serves {self._model}", "model_not_found")

    def _forwarded(self, path: str, fields: Json, tenant: str) -> Forwarded:
        translation = Translation()
        if path not in (routes.CHAT, routes.COMPLETIONS):
            fields, translation = self._as_chat(path, fields)
            path = routes.CHAT
            limits.check_lists(fields)
            if isinstance(translation, Count):
                ask_only_for_prompt(fields)
            elif fields.get("stream") is True:
                options = checked(fields.get("stream_options", {}), Json)
                fields["stream_options"] = options | STREAM_OPTIONS
        self._tenants.set_cache_salt(fields, tenant)
        only_counts = isinstance(translation, Count)
        body = rewrite(path, fields, self._prompts, tenant, only_counts=only_counts)
        return Forwarded(path, body, translation, fields.get("model") == self._model)

    def _as_chat(self, path: str, fields: Json) -> tuple[Json, Translation]:
        if path == routes.TOKENIZE:
            return self._tokenizing.tokenize_chat(fields)
        if path in (routes.MESSAGES, routes.COUNT_TOKENS):
            chat = messages_as_chat(fields, self._prompts)
            if path == routes.COUNT_TOKENS:
                return chat, Count(lambda ids: {"input_tokens": len(ids)})
            if chat["messages"] and chat["messages"][-1]["role"] == "assistant":
                raise BadInput("a prefilled answer is not supported: end with a user's message")
            return chat, MessagesAnswer(self._model)
        repeated = repeated_fields(fields)
        chat, tools = responses_as_chat(fields, self._prompts)
        if path == routes.INPUT_TOKENS:
            named = {"object": "response.input_tokens"}
            return chat, Count(lambda ids: named | {"input_tokens": len(ids)})
        return chat, ResponsesAnswer(repeated, tools)
