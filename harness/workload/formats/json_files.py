"""JSON Lines, and JSON. Which of the two a file is goes by its content."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from harness.text_file import TextFile
from harness.workload.columns import BATCH_ROWS, Batch, Chosen
from harness.workload.formats.records import batches_of, records_in
from harness.workload.limits import (
    MAX_ROWS,
    MAX_VALUES,
    check_limit,
    check_lines,
    check_row,
    in_parts,
    lines_of,
)
from splitserve.errors import BadInput
from splitserve.files import most_json_values

_COMMENTS = ("//", "#")
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?://|#).*)*+")
# msgspec is much faster; the standard library takes NaN and half an emoji, and names lines.
_STRICT = msgspec.json.Decoder()
_LENIENT = json.JSONDecoder(strict=False)
_MAX_FIRST_LINE = 2**24
_MAX_LINES_BEFORE = 100_000  # blank ones and comments
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def read_json_file(source: TextFile, chosen: Chosen) -> Iterator[Batch]:
    if _has_a_value_a_line(source):
        check_lines(source, row_a_line=True)
        first = 1
        for lines in in_parts(lines_of(source), BATCH_ROWS):
            yield from batches_of(_decoded(lines, first), "line", chosen)
            first += len(lines)
    elif (items := _list_items(source)) is not None:
        first = 1
        for some in in_parts(items, BATCH_ROWS):
            yield from batches_of(enumerate(map(_item, some), first), "record", chosen)
            first += len(some)
    else:
        values = _whole(source)
        records = records_in(values[0], chosen) if len(values) == 1 else values
        yield from batches_of(enumerate(records, 1), "record", chosen)


def _has_a_value_a_line(source: TextFile) -> bool:
    with source.open() as file:
        lines = islice(iter(lambda: file.readline(_MAX_FIRST_LINE), ""), _MAX_LINES_BEFORE)
        filled = (line for line in lines if line.strip() and not line.startswith(_COMMENTS))
        head = list(islice(filled, 2))
    if len(head) < 2 or not head[0].endswith("\n"):
        return False
    try:
        _values(head[0], 1)
    except BadInput:
        return False
    return True


def _decoded(lines: list[str], first: int) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, first):
        try:
            yield number, _STRICT.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if not line.isspace():
                yield from ((number, value) for value in _values(line.rstrip(), number))


def _parts(source: TextFile) -> Iterator[bytes]:
    with source.open() as text:
        while part := text.read(2**20):
            yield part.encode(errors="surrogatepass")


def _list_items(source: TextFile) -> list[msgspec.Raw] | None:
    """A list is decoded a record at a time, which takes a tenth of the memory. None if no list."""
    if not next(_parts(source), b"").lstrip().startswith(b"["):
        return None
    content, counter = bytearray(), _ItemCounter()
    for part in _parts(source):
        check_limit(counter.add(part), MAX_ROWS, "rows")
        content += part
    try:
        return msgspec.json.decode(content, type=list[msgspec.Raw])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


class _ItemCounter:
    """Counts a list's items from its text, since even undecoded each takes 50 bytes."""

    def __init__(self) -> None:
        self._count, self._depth, self._num_quotes = 1, 0, 0
        self._escape = b""  # a backslash that ended the last part

    def add(self, part: bytes) -> int:
        """Returns the count so far."""
        part = (self._escape + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if part.endswith(b"\\") else b""
        marks = np.frombuffer(part.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[np.logical_xor.accumulate(is_quote) == self._num_quotes % 2]
        opens, closes = ((marks == a) | (marks == b) for a, b in (b"[{", b"]}"))
        steps = opens.view(np.int8) - closes.view(np.int8)
        depths = self._depth + np.cumsum(steps, dtype=np.int32)
        self._count += int(np.count_nonzero((marks == ord(",")) & (depths == 1)))
        self._depth += int(steps.sum())
        self._num_quotes += int(np.count_nonzero(is_quote))
        return self._count


def _whole(source: TextFile) -> list[Any]:
    num_values = 0
    for part in _parts(source):
        num_values += most_json_values(part)
        check_limit(num_values, MAX_VALUES, "values in JSON that is not a plain list or JSON Lines")
    with source.open() as text:
        return _values(text.read(), 1)


def _item(raw: msgspec.Raw) -> Any:
    check_row(len(raw))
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
