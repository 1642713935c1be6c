"""A checkpoint's tokenizer and chat template, without the seconds that `transformers` takes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness.models import checkpoint_of
from splitserve.config.model_config import read_json_object
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.hub import locate
from splitserve.parsers import chat_template, shows_tools
from splitserve.plain_tools import in_plain_text

Messages = Sequence[Mapping[str, Any]]
# Some templates write today's date. A fixed one keeps a workload the same from day to day.
_TEMPLATE_DATE = datetime(2024, 7, 26)


def load_tokenizer(spec: Spec) -> "Tokenizer":
    source = Path(checkpoint_of(spec)).expanduser()
    if source.name == "config.json" and source.is_file():
        return Tokenizer(source.parent)
    return Tokenizer(locate(checkpoint_of(spec), with_weights=False))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise BadInput(f"{folder} has no tokenizer.json: give one that has with --checkpoint")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"cannot read {path}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = self._settings("special_tokens_map.json") | self._settings("tokenizer_config.json")
        self._template_text = config.get("chat_template")
        self._special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    @property
    def vocab_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        found = [self._tokenizer.token_to_id(self._special_tokens.get("eos_token") or "")]
        for name in ("config.json", "generation_config.json"):
            ids = self._settings(name).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token_id for token_id in found if isinstance(token_id, int))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that have their special tokens already."""
        batch = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in batch]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def chat(self, messages: Messages) -> list[int]:
        """The ids of a conversation, up to where the model's answer begins."""
        return self.encode(self.render(messages), add_special_tokens=False)

    def render(self, messages: Messages) -> str:
        """As `serve` renders them. The first message may have the request's `tools`."""
        tools = messages[0].get("tools") if messages else None
        chat = [{key: each[key] for key in each if key != "tools"} for each in messages]
        if self._template is None or not self._shows_tools:
            functions = [tool["function"] for tool in tools or ()]
            chat, tools = in_plain_text(chat, functions, itemgetter("content")), None
        if self._template is None:
            turns = "\n\n".join(str(message["content"]) for message in chat)
            return self._text_prefix + turns
        try:
            return self._template.render(
                messages=list(map(_with_parsed_arguments, chat)),
                add_generation_prompt=True,
                **({"tools": tools} if tools else {}),
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program, and fails as programs do
            raise BadInput(f"the model's chat template refuses it: {error}") from error

    def is_templated(self, text: str) -> bool:
        """Whether a prompt starts with one of the model's special tokens already."""
        return text.startswith(self._special_texts)

    @cached_property
    def _special_texts(self) -> tuple[str, ...]:
        added = self._tokenizer.get_added_tokens_decoder().values()
        return tuple(token.content for token in added if token.special)

    @cached_property
    def _text_prefix(self) -> str:
        """What the tokenizer puts before plain text: its BOS token, or nothing."""
        bos = self._special_tokens.get("bos_token") or ""
        return bos if self._tokenizer.encode("a").tokens[:1] == [bos] else ""

    @cached_property
    def _shows_tools(self) -> bool:
        return shows_tools(chat_template(self._folder))

    @cached_property
    def _template(self) -> jinja2.Template | None:
        path = self._folder / "chat_template.jinja"
        text = path.read_text("utf-8", "replace") if path.is_file() else self._template_text
        if isinstance(text, list):
            text = next((each["template"] for each in text if each["name"] == "default"), None)
        if not text:
            return None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _TEMPLATE_DATE.strftime}
        # This pair of tags only marks the assistant's words, for training.
        for tag in ("{% generation %}", "{% endgeneration %}"):
            text = text.replace(tag, "{##}")
        try:
            return environment.from_string(text)
        except jinja2.TemplateError as error:
            raise BadInput(f"cannot read the chat template in {self._folder}: {error}") from error

    def _settings(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json_object(path, "is damaged") if path.is_file() else {}


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API has a call's arguments as JSON text, and chat templates expect an object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
