"""JSON Lines, and JSON. Which of the two a file is goes by its content."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from harness.text_file import TextFile
from harness.workload.columns import BATCH_ROWS, Batch, Chosen
from harness.workload.formats.agent_logs import transcript_reader
from harness.workload.formats.records import Part, batches_of, in_batches, records_in
from harness.workload.limits import MAX_VALUES, check_limit, check_lines, in_parts, lines_of
from splitserve.errors import BadInput
from splitserve.files import JSON_MARKS

_COMMENTS = ("//", "#")
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?://|#).*)*+")
# Unlike msgspec's, it takes NaN and half an emoji, which real files have, and it names lines.
_DECODER = json.JSONDecoder(strict=False)
_MAX_FIRST_LINE = 2**24
_MAX_LINES_BEFORE = 100_000  # blank ones and comments


def read_json_file(source: TextFile, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    if not _has_a_value_a_line(source):
        records = enumerate(_records(source, chosen), 1)
        return batches_of(in_batches(records), "record", chosen, notes)
    check_lines(source, row_a_line=True)
    parts = _parts(source)
    head = next(parts, [])
    parts = chain([head], parts)
    if requests_in := transcript_reader(head):
        parts = in_batches(requests_in(chain.from_iterable(parts)))
    return batches_of(parts, "line", chosen, notes)


def _parts(source: TextFile) -> Iterator[Part]:
    first = 1
    for lines in in_parts(lines_of(source), BATCH_ROWS):
        yield list(_numbered(lines, first))
        first += len(lines)


def _numbered(lines: list[str], first: int) -> Iterator[tuple[int, Any]]:
    with suppress(ValueError, RecursionError):  # many lines in one call take half the time
        if len(values := _DECODER.decode(f"[{','.join(lines)}]")) == len(lines):
            return enumerate(values, first)
    numbered = enumerate(map(str.rstrip, lines), first)
    return ((number, value) for number, line in numbered for value in _values(line, number))


def _has_a_value_a_line(source: TextFile) -> bool:
    with source.open() as file:
        lines = islice(iter(lambda: file.readline(_MAX_FIRST_LINE), ""), _MAX_LINES_BEFORE)
        filled = (line for line in lines if line.strip() and not line.startswith(_COMMENTS))
        head = list(islice(filled, 2))
    if len(head) < 2 or not head[0].endswith("\n"):
        return False
    try:
        list(_values(head[0]))
    except BadInput:
        return False
    return True


def _records(source: TextFile, chosen: Chosen) -> Iterator[Any]:
    with source.open() as file:
        text = file.read()
    check_limit(sum(map(text.count, JSON_MARKS)), MAX_VALUES, "values outside JSON Lines")
    start = _next_value(text, 0)
    if text.startswith("[", start):  # a record at a time takes a tenth of the memory
        yield from _values(text, at=start + 1, in_list=True)
    else:
        values = list(_values(text))
        yield from records_in(values[0], chosen) if len(values) == 1 else values


def _values(text: str, first_line: int = 1, *, at: int = 0, in_list: bool = False) -> Iterator[Any]:
    """The JSON values from `at` on, which commas and comment lines may separate."""
    while (at := _next_value(text, at)) < len(text) or in_list:
        if in_list and text.startswith("]", at) and _next_value(text, at + 1) == len(text):
            return
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            after_comma = text[: error.pos].rstrip().endswith(",")
            closes = text[error.pos : error.pos + 1] in ("]", "}")
            cause = "a comma follows the last item" if after_comma and closes else error.msg
            raise BadInput(
                f"line {first_line + error.lineno - 1}, column {error.colno} is not JSON: {cause}"
            ) from error
        except (RecursionError, ValueError) as error:
            line = first_line + text.count("\n", 0, at)
            raise BadInput(f"line {line} is nested too deeply, or has too long a number") from error
        yield value


def _next_value(text: str, at: int) -> int:
    gap = _BETWEEN_VALUES.match(text, at)
    return gap.end() if gap else at
