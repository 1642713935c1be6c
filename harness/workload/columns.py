"""The fields of a request, the names that their columns usually have, and a column's cells."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any

from splitserve.errors import BadInput

BATCH_ROWS = 1024


class Field(StrEnum):
    PROMPT = "prompt"  # text, chat messages or token ids
    CONTEXT = "context"
    SYSTEM = "system"
    TOOLS = "tools"
    REFERENCE = "reference"
    PROMPT_TOKENS = "prompt_tokens"
    NEW_TOKENS = "new_tokens"  # the same, less the earlier turns of the session
    OUTPUT_TOKENS = "output_tokens"
    TIME = "time"
    END_TIME = "end_time"
    MAX_TOKENS = "max_tokens"
    MAX_COMPLETION_TOKENS = "max_completion_tokens"
    SESSION = "session"
    AGENT = "agent"  # a sub-agent within its session
    DELAY = "delay"  # from the end of the session's last answer
    OFFSET = "offset"  # from the session's start
    DURATION = "duration"
    SHARED_TOKENS = "shared_tokens"
    HASH_IDS = "hash_ids"


@lru_cache(maxsize=2**12)
def plain_name(name: str) -> str:
    """`ContextTokens`, `context_tokens` and `Context tokens (count)` are one name."""
    name = unicodedata.normalize("NFKC", name[:200]).casefold()
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", name)


def path_of(name: str) -> list[str]:
    """`a.b.0`, `a[].b[0]` and `a[*].b.0` are one path."""
    return re.sub(r"\[(\d+)\]", r".\1", re.sub(r"\[\*?\]", "", name.strip())).split(".")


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
NAMES = {
    Field.PROMPT: _names(
        _STRUCTURED, "prompt prompts instruction question query text_input turns input article text"
    ),
    Field.CONTEXT: _names("input context"),
    Field.SYSTEM: _names("system system_prompt instructions"),
    Field.TOOLS: _names("tools functions"),
    Field.REFERENCE: _names(
        "reference reference_answer output response answer completion target summary highlights"
    ),
    Field.PROMPT_TOKENS: _names(
        _length_names("prompt input context request prefill"),
        "isl tokens_in tok_input_length input_sequence_length tokens_prompt",
    ),
    Field.NEW_TOKENS: (),
    Field.OUTPUT_TOKENS: _names(
        "generated_length_median",
        _length_names("generated output completion response decode answer"),
        "osl tokens_out output_sequence_length tokens_completion candidates_token_count",
    ),
    Field.TIME: _with_units(
        "request_start_time request_start timestamp arrival_time arrival arrived_at start_time "
        "start_time_unix_nano datetime time ts"
    ),
    Field.END_TIME: _with_units("request_end_time request_end end_time end_time_unix_nano"),
    Field.MAX_TOKENS: _names("max_tokens max_new_tokens max_output_tokens"),
    Field.MAX_COMPLETION_TOKENS: _names("max_completion_tokens"),
    # AIPerf sends a conversation many times, each under a correlation id of its own.
    Field.SESSION: _names("root_correlation_id x_correlation_id session_id conversation_id"),
    Field.AGENT: _names("agent_id x_correlation_id"),
    Field.DELAY: (*_with_units("delay think_time pause"), *_names("think_s think_ms")),
    Field.OFFSET: _names("offset_s offset_ms"),
    Field.DURATION: (
        *_names("api_s"),
        *_with_units("api_time request_latency request_duration duration latency"),
    ),
    Field.SHARED_TOKENS: _names("shared_head_tokens"),
    Field.HASH_IDS: _names("hash_ids block_hashes"),
}
# In a set of prompts these say when it was made, so only a log of lengths has its times in them.
LOGGED_AT = _with_units("created_at created")
TEXT_FIELDS = (Field.PROMPT, Field.CONTEXT, Field.SYSTEM, Field.TOOLS, Field.REFERENCE)
OPTIONAL_FIELDS = (
    Field.MAX_TOKENS,
    Field.MAX_COMPLETION_TOKENS,
    Field.SESSION,
    Field.AGENT,
    Field.END_TIME,
    Field.DELAY,
    Field.TOOLS,
    Field.OFFSET,
    Field.DURATION,
    Field.SHARED_TOKENS,
    Field.HASH_IDS,
)

# From `--column`: a field's column, or "" for a field that is not to be read.
Chosen = Mapping[Field, str]


def parse_chosen(assignments: Iterable[str]) -> Chosen:
    chosen = {}
    for assignment in assignments:
        left, equals, name = assignment.partition("=")
        key = plain_name(left)
        fields = [field for field in Field if key in (plain_name(field), *NAMES[field])]
        if not equals or not fields:
            raise BadInput(
                f"--column {assignment}: write it as FIELD=COLUMN, "
                f"where FIELD is one of {', '.join(Field)}"
            )
        chosen[fields[0]] = name.strip()
    return chosen


@lru_cache(maxsize=2**12)
def field_of(name: str) -> Field | None:
    own = spellings(name)
    return next((f for f in Field if any(each in NAMES[f] for each in own)), None)


def spellings(name: str) -> list[str]:
    path = path_of(name[:400])
    return [plain_name(".".join(path[level:])) for level in range(len(path))]


@dataclass(frozen=True)
class Column:
    """Some rows of one column, as the file has them."""

    name: str
    cells: Sequence[Any]
    places: Sequence[int]
    unit: str  # what `places` counts: lines or rows
    summands: tuple["Column", ...] = ()  # the others of `--column prompt_tokens=a+b`
    similar: tuple["Column", ...] = ()  # the others whose names look like prompt tokens

    @property
    def parent(self) -> str:
        return self.name[: self.name.rfind(".") + 1]

    def only(self, rows: Sequence[int]) -> "Column":
        return Column(
            self.name,
            [self.cells[row] for row in rows],
            [self.places[row] for row in rows],
            self.unit,
            tuple(each.only(rows) for each in self.summands),
            tuple(each.only(rows) for each in self.similar),
        )

    def refusal(self, index: int, why: str) -> BadInput:
        cell = self.cells[index]
        found = "is empty" if cell is None or cell == "" else f"is {reprlib.repr(cell)}"
        return BadInput(f"{self.unit} {self.places[index]}: {self.name!r} {found}, {why}")


Batch = dict[Field, Column]
