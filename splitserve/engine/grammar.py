"""Guided decoding with llguidance: from Dynamo's `guided_decoding` to the allowed tokens."""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from numpy.typing import NDArray

from splitserve.errors import BadInput

T = TypeVar("T")
Json = dict[str, Any]

MAX_GRAMMAR_BYTES = 2**20
_MAX_BYTES_OF_CHOICES = 2**22  # each choice has its own copy of the lexer
_MAX_OBJECTS = 10_000  # each takes about 10 kB to compile
_MAX_KEYS = 1000  # the time to compile grows with the square of an object's properties
# llguidance follows `$ref`s by recursion, and an overflow would end the process. This stack holds
# the longest chain that fits the limits above.
_STACK_BYTES = 2**28
# Masks are computed within a step, so a request's choices share these: the work for one token,
# which other streams wait for, and the lexer's states, which are memory.
_STEP_FUEL, _LEXER_STATES = 800_000, 100_000
_MAX_CAUSE_LENGTH = 300
# With free whitespace, a small model may write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else a fixed text such as `</tool_call>` is forced in pieces, though the model has a token for it,
# and all 300,000 bytes that `a{300000}` forces are worked out in one step.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'


class Grammar:
    """Where one answer stands in its grammar. `failure` is set if it cannot go on."""

    def __init__(
        self, compiled: asyncio.Future[LLMatcher], own_eos_id: int, eos_ids: frozenset[int]
    ) -> None:
        self._compiled = compiled  # held, so that the request's later choices find it
        self._matcher = compiled.result().deep_copy()
        self._own_eos_id, self._eos_ids = own_eos_id, list(eos_ids)
        self.failure: str | None = None

    def allowed_after(self, token_ids: list[int]) -> NDArray[np.bool_]:
        """Take in the answer's newest tokens. After a failure, only an end may follow."""
        matcher = self._matcher
        if token_ids:
            matcher.consume_tokens(token_ids)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        if matcher.is_error():
            self.failure = matcher.get_error()
        allowed[self._own_eos_id] = False
        allowed[self._eos_ids] = matcher.is_stopped() or matcher.is_accepting()
        return allowed


class GrammarCompiler:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._compiling = _SharedWork[LLMatcher]()
        self._tokenizer: LLTokenizer | None = None
        # Not on first use: this holds the interpreter lock throughout, and streams would stall.
        try:
            self._tokenizer = _read_tokenizer(folder, vocab_size)
        except ValueError as error:
            self._failure = str(error)

    async def compile(self, guided: Json, eos_ids: frozenset[int], num_choices: int = 1) -> Grammar:
        if not eos_ids:
            raise BadInput("guided decoding needs a model that has an end-of-sequence token")
        if guided.get("grammar") is not None:
            raise BadInput("guided_grammar is not supported by the embedded engine")
        if (tokenizer := self._tokenizer) is None:
            raise BadInput(f"guided decoding cannot use this model's tokenizer: {self._failure}")
        if num_choices * len(msgspec.json.encode(guided)) > _MAX_BYTES_OF_CHOICES:
            raise grammar_error(f"`n` times its size is over {_MAX_BYTES_OF_CHOICES:,} bytes")
        limits = _limits(num_choices)
        compiled = self._compiling.start(
            guided,
            num_choices,
            lambda: LLMatcher(tokenizer, _grammar_of(guided), log_level=0, limits=limits),
        )
        if (matcher := await asyncio.shield(compiled)).is_error():
            raise grammar_error(matcher.get_error())
        return Grammar(compiled, tokenizer.eos_token, eos_ids)


class GrammarChecker:
    def __init__(self) -> None:
        self._checking = _SharedWork[str]()

    async def check(self, guided: Json) -> None:
        """Refuse a constraint that is wrong, or that could be met only in part."""
        if guided.get("grammar") is not None:  # each engine has a dialect of its own
            return
        checked = self._checking.start(
            guided, 1, lambda: LLMatcher.validate_grammar(_grammar_of(guided), limits=_limits(1))
        )
        if cause := await asyncio.shield(checked):
            raise grammar_error(cause)


class _SharedWork(Generic[T]):
    """A request's choices share one compilation of their grammar, for as long as any holds it."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[bytes, asyncio.Future[T]] = WeakValueDictionary()

    def start(self, guided: Json, num_choices: int, work: Callable[[], T]) -> asyncio.Future[T]:
        key = msgspec.json.encode([guided, num_choices])
        if (future := self._held.get(key)) is None:
            future = self._held[key] = _on_a_deep_stack(work)
        return future


def _limits(num_choices: int) -> LLParserLimits:
    return LLParserLimits(
        step_lexer_fuel=min(LLParserLimits().step_lexer_fuel, _STEP_FUEL // num_choices),
        max_lexer_states=_LEXER_STATES // num_choices,
        verbose_errors=False,
    )


def grammar_error(cause: str) -> BadInput:
    """A cause may quote much of the schema, and then its end says what is wrong."""
    cause, half = " ".join(cause.replace("<non-verbose/>", "").split()), _MAX_CAUSE_LENGTH // 2
    if len(cause) > _MAX_CAUSE_LENGTH:
        cause = f"{cause[:half]} ... {cause[-half:]}"
    if cause.startswith("NoExtension"):
        cause = "no text matches it"
    if cause.startswith("lexer error"):
        cause = f"it is too complex to follow, at least for this `n` ({cause})"
    return BadInput(f"the schema or pattern cannot be used: {cause}")


def _grammar_of(guided: Json) -> str:
    _check_size(guided)
    if (regex := guided.get("regex")) is not None:
        rules = [f"start: /{regex_to_lark(regex)}/"]
    elif choices := guided.get("choice"):
        rules = ["start: CHOICE", "CHOICE: " + " | ".join(map(_literal, choices))]
    elif (tag := guided.get("structural_tag")) is not None:
        rules = [*_rules("start", tag["format"]), r"TEXT: /(.|\n)*/"]
    else:
        rules = [f"start: {_json_rule(guided.get('json'))}"]
    return "\n".join([_ANY_SPELLING, *rules])


def _check_size(guided: Json) -> None:
    if len(text := msgspec.json.encode(guided)) > MAX_GRAMMAR_BYTES:
        raise grammar_error(f"it is over the limit of {MAX_GRAMMAR_BYTES:,} bytes")
    widths: list[int] = []
    json.loads(text, object_hook=lambda part: widths.append(len(part)))
    if len(widths) > _MAX_OBJECTS:
        raise grammar_error(f"it has over {_MAX_OBJECTS:,} objects")
    if max(widths) > _MAX_KEYS:
        raise grammar_error(f"an object in it has over {_MAX_KEYS:,} keys")


def _rules(name: str, form: Json) -> list[str]:
    """Lark for the parts of XGrammar's structural tags that `router/http/tools.py` writes."""
    if form["type"] == "json_schema":
        return [f"{name}: {_json_rule(form['json_schema'])}"]
    if form["type"] == "or":
        parts = {f"{name}_{index}": part for index, part in enumerate(form["elements"])}
        rules = [rule for part in parts.items() for rule in _rules(*part)]
        return [f"{name}: {' | '.join(parts)}", *rules]
    [trigger] = form["triggers"]
    calls = [
        f"{_literal(tag['begin'].removeprefix(trigger))} "
        f"{_json_rule(tag['content']['json_schema'])} {_literal(tag['end'])}"
        for tag in form["tags"]
    ]
    first = f"{_literal(trigger)} {name}_call " if form["at_least_one"] else ""
    return [
        f"{name}: {first}({name}_text {name}_call)* TEXT",
        f"{name}_text[lazy]: TEXT {_literal(trigger)}",
        f"{name}_call: {' | '.join(calls)}",
    ]


def _json_rule(schema: object) -> str:
    if not isinstance(schema, dict):
        raise grammar_error("it is not a JSON object")
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    """llguidance takes added tokens such as `<think>` for special ones, which match no text."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added, vocab = tokenizer.get("added_tokens") or [], tokenizer["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab |= {token["content"]: token["id"] for token in added}
        tokenizer["added_tokens"] = [token for token in added if not _is_plain_tag(token)]
    # Each request has its own ends, so any token that is no text will do here.
    own_eos_id = next((token["id"] for token in added if token["special"]), None)
    return LLTokenizer(json.dumps(tokenizer), vocab_size, own_eos_id)


def _is_plain_tag(token: Json) -> bool:
    return not token["special"] and token["content"].isascii() and token["content"][:1] == "<"


def _on_a_deep_stack(work: Callable[[], T]) -> asyncio.Future[T]:
    usual, thread = threading.stack_size(_STACK_BYTES), ThreadPoolExecutor(1, "grammar")
    try:
        future = thread.submit(work)
    finally:
        threading.stack_size(usual)
        thread.shutdown(wait=False)
    return asyncio.wrap_future(future)
