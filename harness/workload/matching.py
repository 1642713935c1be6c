"""Which of a file's columns means what, by its name or by `--column`."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from harness.workload.columns import (
    LOGGED_AT,
    NAMES,
    TEXT_FIELDS,
    Batch,
    Chosen,
    Column,
    Field,
    field_of,
    path_of,
    plain_name,
    spellings,
)
from splitserve.errors import BadInput

_PROMPT_PART = re.compile(r"prompt|input|context|prefill|prefix|system|user|tool|history|cache")
_NO_COUNT = re.compile(
    r"output|completion|generated|cost|price|rate|throughput|second|time|max|limit|window|detail|"
    r"diff|pct|ids$"
)


class NoRequests(BadInput):
    """No column has prompts or their lengths."""


def recognise(names: Sequence[str], chosen: Chosen) -> dict[Field, int]:
    """The position of each field's column. `a.b`, which is nested, also answers to `b`."""
    # By the number of steps that a spelling leaves out. The least nested column wins.
    levels: list[dict[str, list[int]]] = []
    for position, name in enumerate(names):
        for level, spelling in enumerate(spellings(name)):
            levels += [{}] * (level == len(levels))
            levels[level].setdefault(spelling, []).append(position)
    found: dict[Field, int] = {}

    def find(field: Field, wanted: Sequence[str]) -> None:
        matches = (i for at in levels for name in wanted if name for i in at.get(name, ())[::-1])
        if (position := next((i for i in matches if i not in found.values()), None)) is not None:
            found[field] = position

    for field, name in chosen.items():
        first = _summands(name, names)[0]
        if first and first in names:
            found[field] = names.index(first)
        else:  # a row in a list has lost the list's name
            for spelling in spellings(first):
                if field not in found:
                    find(field, [spelling])
    for field in Field:
        if field not in chosen:
            find(field, NAMES[field])
    unused: list[Field] = [] if Field.PROMPT_TOKENS in found else [Field.HASH_IDS]
    if Field.PROMPT not in found or (
        chosen.get(Field.PROMPT_TOKENS) and not chosen.get(Field.PROMPT)
    ):
        unused = [*TEXT_FIELDS]
        if Field.TIME not in found and Field.TIME not in chosen and Field.SESSION in found:
            find(Field.TIME, LOGGED_AT)
    elif chosen.get(Field.PROMPT):
        unused = [Field.PROMPT_TOKENS, Field.HASH_IDS]
    if Field.SESSION not in found:
        unused += [Field.AGENT, Field.OFFSET, Field.END_TIME, Field.DURATION, Field.SHARED_TOKENS]
    return {field: i for field, i in found.items() if field not in unused or chosen.get(field)}


def batch_of(names: Sequence[str], chosen: Chosen, column_at: Callable[[int], Column]) -> Batch:
    found = select(names, chosen)
    batch = {field: column_at(position) for field, position in found.items()}
    if column := batch.get(Field.PROMPT_TOKENS):
        others = _summands(chosen.get(Field.PROMPT_TOKENS, ""), names)[1:]
        summands = [select(names, {Field.PROMPT_TOKENS: n})[Field.PROMPT_TOKENS] for n in others]
        similar = [
            position
            for position, name in enumerate(names)
            if _is_prompt_part(name, column.parent) and position not in (*found.values(), *summands)
        ]
        batch[Field.PROMPT_TOKENS] = replace(
            column, summands=tuple(map(column_at, summands)), similar=tuple(map(column_at, similar))
        )
    return batch


def _summands(name: str, names: Sequence[str]) -> list[str]:
    return [name] if name in names else [each.strip() for each in name.split("+")]


def _is_prompt_part(name: str, parent: str) -> bool:
    """Beside the prompt's length, or the cached tokens among its details."""
    rest = name.removeprefix(parent)
    plain = plain_name(rest)
    if not name.startswith(parent) or "." in rest:
        nested = r"(prompt|input)tokensdetailscachedtokens|cache(read|creation)inputtokens"
        return name.startswith(parent) and bool(re.fullmatch(nested, plain))
    is_count = "tok" in plain or field_of(rest) is Field.PROMPT_TOKENS
    return is_count and bool(_PROMPT_PART.search(plain)) and not _NO_COUNT.search(plain)


def has_requests(found: Iterable[Field]) -> bool:
    return not {Field.PROMPT, Field.PROMPT_TOKENS}.isdisjoint(found)


def select(names: Sequence[str], chosen: Chosen) -> dict[Field, int]:
    """As `recognise`, but the columns must be enough, and leave no doubt."""
    found = recognise(names, chosen)
    listed = ", ".join(f"{name!r:.42}" for name in names[:20] if name) or "none"
    for field, name in chosen.items():
        if name and field not in found:
            raise BadInput(f"--column {field}={name} names no column; there are {listed}")
    if not has_requests(found):
        if any(names) and all(re.fullmatch(r"[\d\s.:-]*", name) for name in names):
            raise BadInput(
                f"its numbers ({listed}) have no header: add a first line that names the columns, "
                "such as prompt_tokens,output_tokens"
            )
        raise NoRequests(
            f"no column of prompts or of their lengths among {listed}: name one with "
            "--column prompt=NAME, or --column prompt_tokens=NAME --column output_tokens=NAME"
        )
    if Field.PROMPT_TOKENS in found and Field.PROMPT_TOKENS not in chosen:
        own = names[found[Field.PROMPT_TOKENS]]
        for name in names:  # as in `total.input_tokens` and `last.input_tokens`
            if (
                name != own
                and name.count(".") == own.count(".") > 0
                and path_of(name)[-1] == path_of(own)[-1]
            ):
                raise BadInput(
                    f"{name!r:.100} and {own!r:.100} both look like prompt tokens: name one, or "
                    "their sum, with --column prompt_tokens=NAME+NAME --column output_tokens=NAME"
                )
    for field, position in found.items():
        twins = [name for name in names if plain_name(name) == plain_name(names[position])]
        if len(twins) > 1 and (names.count(names[position]) > 1 or field not in chosen):
            raise BadInput(f"columns {twins[0]!r} and {twins[1]!r} are both {field}: rename one")
    return found
