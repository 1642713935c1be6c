"""JSON Lines, and JSON. Which of the two a file is goes by its content."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from harness.text_file import TextFile
from harness.workload.columns import Batch, Chosen
from harness.workload.formats.records import batches_of, records_in
from harness.workload.limits import MAX_ROWS, check_limit, check_lines
from splitserve.errors import BadInput

_COMMENTS = ("//", "#")
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?://|#).*)*+")
# msgspec is much faster; the standard library takes NaN and half an emoji, and names lines.
_STRICT = msgspec.json.Decoder()
_LENIENT = json.JSONDecoder(strict=False)
_MAX_FIRST_LINE = 2**24


def read_json_file(source: TextFile, chosen: Chosen) -> Iterator[Batch]:
    if _has_a_value_a_line(source):
        check_lines(source)
        return batches_of(_lines(source), "line", chosen)
    return batches_of(enumerate(_document(source, chosen), 1), "record", chosen)


def _has_a_value_a_line(source: TextFile) -> bool:
    with source.open() as file:
        lines = iter(lambda: file.readline(_MAX_FIRST_LINE), "")
        filled = (line for line in lines if line.strip() and not line.startswith(_COMMENTS))
        head = list(islice(filled, 2))
    if len(head) < 2 or not head[0].endswith("\n"):
        return False
    try:
        _values(head[0], 1)
    except BadInput:
        return False
    return True


def _lines(source: TextFile) -> Iterator[tuple[int, Any]]:
    with source.open() as file:
        for number, line in enumerate(file, 1):
            try:
                yield number, _STRICT.decode(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                yield from ((number, value) for value in _values(line.rstrip(), number))


def _document(source: TextFile, chosen: Chosen) -> Iterable[Any]:
    try:  # a long array is decoded a record at a time, which takes a tenth of the memory
        with source.open() as text:
            content = b"".join(part.encode() for part in iter(lambda: text.read(2**20), ""))
        items = msgspec.json.decode(content, type=list[msgspec.Raw])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        content = b""
        with source.open() as text:
            values = _values(text.read(), 1)
        return records_in(values[0], chosen) if len(values) == 1 else values
    check_limit(len(items), MAX_ROWS, "rows")
    return map(_item, items)


def _item(raw: msgspec.Raw) -> Any:
    try:
        return _STRICT.decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _values(bytes(raw).decode(), 1)[0]


def _values(text: str, first_line: int) -> list[Any]:
    """The JSON values in `text`, which commas and comment lines may separate."""
    values = []
    position = 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        try:
            value, position = _LENIENT.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            after_comma = text[: error.pos].rstrip().endswith(",")
            closes = text[error.pos : error.pos + 1] in ("]", "}")
            cause = "a comma follows the last item" if after_comma and closes else error.msg
            raise BadInput(
                f"line {first_line + error.lineno - 1}, column {error.colno} is not JSON: {cause}"
            ) from error
        except (RecursionError, ValueError) as error:
            line = first_line + text.count("\n", 0, gap.end())
            raise BadInput(f"line {line} is nested too deeply, or has too long a number") from error
        values.append(value)
        check_limit(len(values), MAX_ROWS, "rows")
    return values
