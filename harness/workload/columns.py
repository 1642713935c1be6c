"""Which of a file's columns means what, by its name or by `--column`."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from splitserve.errors import BadInput

BATCH_ROWS = 1024


class Field(StrEnum):
    PROMPT = "prompt"  # text, chat messages or token ids
    CONTEXT = "context"
    SYSTEM = "system"
    REFERENCE = "reference"
    PROMPT_TOKENS = "prompt_tokens"
    OUTPUT_TOKENS = "output_tokens"
    TIME = "time"
    MAX_TOKENS = "max_tokens"
    MAX_COMPLETION_TOKENS = "max_completion_tokens"
    SESSION = "session"
    DELAY = "delay"  # from the end of the session's last answer
    OFFSET = "offset"  # from the session's start
    DURATION = "duration"
    SHARED_TOKENS = "shared_tokens"
    HASH_IDS = "hash_ids"


def plain_name(name: str) -> str:
    """`ContextTokens`, `context_tokens` and `Context tokens (count)` are one name."""
    name = unicodedata.normalize("NFKC", name[:200]).casefold()
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", name)


def _names(*lists: str) -> tuple[str, ...]:
    return tuple(plain_name(name) for names in lists for name in names.split())


def _with_units(names: str) -> tuple[str, ...]:
    return tuple(
        name + unit for name in _names(names) for unit in ("", "s", "ms", "us", "ns", "utc")
    )


def _length_names(sides: str) -> str:
    ends = ("tokens", "length", "len", "toks", "token_count", "token_length", "lengths", "lens")
    return " ".join(f"{side}_{end} num_{side}_{end}" for side in sides.split() for end in ends)


_STRUCTURED = "tok_input input_ids prompt_token_ids token_ids messages conversations conversation"
STRUCTURED_NAMES = _names(_STRUCTURED)
# A field takes the first of its names that the file has.
_NAMES = {
    Field.PROMPT: _names(
        _STRUCTURED, "prompt prompts instruction question query text_input turns input article text"
    ),
    Field.CONTEXT: _names("input context"),
    Field.SYSTEM: _names("system system_prompt"),
    Field.REFERENCE: _names(
        "reference reference_answer output response answer completion target summary highlights"
    ),
    Field.PROMPT_TOKENS: _names(
        _length_names("prompt input context request prefill"), "isl tokens_in tok_input_length"
    ),
    Field.OUTPUT_TOKENS: _names(
        "generated_length_median",
        _length_names("generated output completion response decode answer"),
        "osl tokens_out",
    ),
    Field.TIME: _with_units(
        "timestamp arrival_time arrival arrived_at start_time datetime time ts"
    ),
    Field.MAX_TOKENS: _names("max_tokens max_new_tokens max_output_tokens"),
    Field.MAX_COMPLETION_TOKENS: _names("max_completion_tokens"),
    Field.SESSION: _names("session_id conversation_id"),
    Field.DELAY: _with_units("delay think_time think pause"),
    Field.OFFSET: _with_units("offset t"),
    Field.DURATION: _with_units("api_time api duration latency"),
    Field.SHARED_TOKENS: _names("shared_head_tokens"),
    Field.HASH_IDS: _names("hash_ids block_hashes"),
}
TEXT_FIELDS = (Field.PROMPT, Field.CONTEXT, Field.SYSTEM, Field.REFERENCE)
OPTIONAL_FIELDS = (
    Field.MAX_TOKENS,
    Field.MAX_COMPLETION_TOKENS,
    Field.SESSION,
    Field.DELAY,
    Field.OFFSET,
    Field.DURATION,
    Field.SHARED_TOKENS,
    Field.HASH_IDS,
)

# From `--column`: a field's column, or "" for a field that is not to be read.
Chosen = Mapping[Field, str]


@dataclass(frozen=True)
class Column:
    """Some rows of one column, as the file has them."""

    name: str
    cells: Sequence[Any]
    places: Sequence[int]
    unit: str  # what `places` counts: lines or rows

    def refusal(self, index: int, why: str) -> BadInput:
        cell = self.cells[index]
        found = "is empty" if cell is None or cell == "" else f"is {reprlib.repr(cell)}"
        return BadInput(f"{self.unit} {self.places[index]}: {self.name!r} {found}, {why}")


Batch = dict[Field, Column]


def parse_chosen(assignments: Iterable[str]) -> Chosen:
    chosen = {}
    for assignment in assignments:
        left, equals, name = assignment.partition("=")
        key = plain_name(left)
        fields = [field for field in Field if key in (plain_name(field), *_NAMES[field])]
        if not equals or not fields:
            raise BadInput(
                f"--column {assignment}: write it as FIELD=COLUMN, "
                f"where FIELD is one of {', '.join(Field)}"
            )
        chosen[fields[0]] = name.strip()
    return chosen


def recognise(names: Sequence[str], chosen: Chosen) -> dict[Field, int]:
    """The position of each field's column. `a.b`, which is nested, also answers to `b`."""
    whole = [plain_name(name) for name in names]
    leaves = [plain_name(name.rpartition(".")[2]) for name in names]
    found: dict[Field, int] = {}
    for field in (*chosen, *(field for field in Field if field not in chosen)):
        if chosen.get(field) in names and chosen[field]:
            found[field] = names.index(chosen[field])
            continue
        wanted = [plain_name(chosen[field])] if field in chosen else _NAMES[field]
        for spellings in (whole, leaves):
            free = {name: i for i, name in enumerate(spellings) if i not in found.values() and name}
            if (match := next((name for name in wanted if name in free), None)) is not None:
                found[field] = free[match]
                break
    lengths_chosen = chosen.get(Field.PROMPT_TOKENS) and not chosen.get(Field.PROMPT)
    unused: Sequence[Field] = (Field.PROMPT_TOKENS, Field.HASH_IDS)
    if Field.PROMPT not in found or lengths_chosen:
        unused = TEXT_FIELDS
    if Field.SESSION not in found:
        unused = (*unused, Field.OFFSET, Field.DURATION, Field.SHARED_TOKENS)
    return {field: i for field, i in found.items() if field not in unused or chosen.get(field)}


def has_requests(found: Iterable[Field]) -> bool:
    return not {Field.PROMPT, Field.PROMPT_TOKENS}.isdisjoint(found)


def select(names: Sequence[str], chosen: Chosen) -> dict[Field, int]:
    """As `recognise`, but the columns must be enough, and leave no doubt."""
    found = recognise(names, chosen)
    listed = ", ".join(reprlib.repr(name) for name in names[:20] if name) or "none"
    for field, name in chosen.items():
        if name and field not in found:
            raise BadInput(f"--column {field}={name} names no column; there are {listed}")
    if not has_requests(found):
        if any(names) and all(re.fullmatch(r"[\d\s.:-]*", name) for name in names):
            raise BadInput(
                f"its numbers ({listed}) have no header: add a first line that names the columns, "
                "such as prompt_tokens,output_tokens"
            )
        raise BadInput(
            f"no column of prompts or of their lengths among {listed}: name one with "
            "--column prompt=NAME, or --column prompt_tokens=NAME --column output_tokens=NAME"
        )
    for field, position in found.items():
        twins = [name for name in names if plain_name(name) == plain_name(names[position])]
        if len(twins) > 1 and (names.count(names[position]) > 1 or field not in chosen):
            raise BadInput(f"columns {twins[0]!r} and {twins[1]!r} are both {field}: rename one")
    return found
