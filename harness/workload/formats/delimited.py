"""CSV and its kin: any usual separator, below a title or above a total."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, islice, pairwise

import msgspec

from harness.text_file import TextFile
from harness.workload.columns import BATCH_ROWS, Batch, Chosen, Column, Field
from harness.workload.formats.nesting import Flattener
from harness.workload.formats.records import Part, batches_of
from harness.workload.limits import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    MAX_ROW_CHARACTERS,
    PART_SIZE,
    check_limit,
    check_lines,
    check_row,
    lines_of,
)
from harness.workload.matching import batch_of, has_requests, recognise, select
from splitserve.errors import BadInput

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that no text has, so that commas in a lone column are text
_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARACTERS = 20_000
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|average|mean):?\s*", re.IGNORECASE)
_UNIT = re.compile(r"\W*(tokens?|count|n|s|ms|secs?|seconds|utc|)\W*", re.IGNORECASE)


class Header(msgspec.Struct, frozen=True):
    line: int
    separator: str
    names: list[str]


def find_header(source: TextFile, chosen: Chosen) -> Header | None:
    """The first line that names a column of requests. A lone name yields to a later, wider one."""
    lone = None
    for header in _possible_headers(source):
        found = recognise(header.names, chosen)
        if has_requests(found):
            if len(header.names) > 1 and (lone is None or len(found) > 1):
                return header
            lone = lone or Header(header.line, _ONE_COLUMN, header.names)
    return lone


def read_delimited(source: TextFile, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    header = find_header(source, chosen) or max(
        _possible_headers(source), key=lambda each: len(each.names), default=Header(1, ",", [])
    )
    found = recognise(header.names, chosen)
    is_enough = has_requests(found) and all(f in found for f, name in chosen.items() if name)
    if not is_enough and any(
        map(Flattener(chosen).opens, header.names)
    ):  # cells that may hold JSON
        check_lines(source, row_a_line=False)
        parts = (_records(header, lines, rows) for lines, rows in _rows(source, header))
        yield from batches_of(parts, "line", chosen, notes)
        return
    try:
        found = select(header.names, chosen)
    except BadInput as error:
        raise BadInput(f"line {header.line}: {error}") from error
    check_lines(source, row_a_line=Field.PROMPT not in found)  # a prompt may take many lines
    end: tuple[list[int], list[list[str]]] = ([], [])
    for number, ((lines, rows), following) in enumerate(
        pairwise(chain(_rows(source, header), [end]))
    ):
        if number == 0 and Field.PROMPT_TOKENS in found and _is_units(rows[0], found):
            del lines[0], rows[0]
        if following is end and rows and _is_total(rows[-1], found):
            del lines[-1], rows[-1]
        if rows:
            yield batch_of(header.names, chosen, partial(_column, header.names, rows, lines))


def _records(header: Header, lines: list[int], rows: list[list[str]]) -> Part:
    return [
        (line, {name: cell for name, cell in zip(header.names, row, strict=True) if cell})
        for line, row in zip(lines, rows, strict=True)
    ]


def _column(names: list[str], rows: list[list[str]], lines: list[int], position: int) -> Column:
    return Column(names[position], [row[position] for row in rows], lines, "line")


def _possible_headers(source: TextFile) -> Iterator[Header]:
    for number, line in enumerate(islice(lines_of(source), _HEADER_WITHIN_LINES), 1):
        if not line.strip() or len(line) > _MAX_HEADER_CHARACTERS:
            continue
        for separator in [each for each in _SEPARATORS if each in line] or [_ONE_COLUMN]:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield Header(number, separator, [cell.strip() for cell in cells])


def _rows(source: TextFile, header: Header) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Batches of rows that are as wide as the header and not blank, with their line numbers."""
    csv.field_size_limit(MAX_FILE_BYTES)
    width = len(header.names)
    row_characters = num_cells = 0

    def below() -> Iterator[str]:
        nonlocal row_characters
        for line in islice(lines_of(source), header.line, None):
            row_characters += len(line)  # quotes let a row take many lines
            if row_characters > MAX_ROW_CHARACTERS:
                check_row(row_characters)
            yield line

    reader = csv.reader(below(), delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        first = header.line + reader.line_num + 1
        rows: list[list[str]] = []
        size = 0
        try:
            for row in islice(reader, BATCH_ROWS):
                rows.append(row)
                size, row_characters = size + row_characters, 0
                if size > PART_SIZE:
                    break
        except csv.Error as error:
            raise BadInput(
                f"line {_starts(rows, first)[-1]}: a quote is not closed, or text follows it; "
                'put the whole cell in quotes, and write a quote inside it as ""'
            ) from error
        if not rows:
            return
        num_cells += max(sum(map(len, rows)), width * len(rows))
        check_limit(num_cells, MAX_CELLS, "cells")
        lines = list(range(first, header.line + reader.line_num + 1))
        if len(lines) != len(rows):
            lines = _starts(rows, first)[:-1]
        if set(map(len, rows)) != {width} or not all(map(str.strip, map("".join, rows))):
            filled = [i for i, row in enumerate(rows) if "".join(row).strip()]
            rows = [_fit(rows[i], width, lines[i]) for i in filled]
            lines = [lines[i] for i in filled]
        if rows:
            yield lines, rows


def _starts(rows: list[list[str]], first: int) -> list[int]:
    """The line on which each row starts, and the one after the last row."""
    return list(accumulate(("".join(row).count("\n") + 1 for row in rows), initial=first))


def _fit(row: list[str], width: int, line: int) -> list[str]:
    if "".join(row[width:]).strip():
        raise BadInput(
            f"line {line} has {len(row)} cells and the header has {width}: "
            "put quotes around a cell that holds the separator"
        )
    return row + [""] * (width - len(row))


def _is_units(row: list[str], found: dict[Field, int]) -> bool:
    return all(len(row[i]) < 20 and _UNIT.fullmatch(row[i]) for i in found.values()) and any(
        row[i] for i in found.values()
    )


def _is_total(row: list[str], found: dict[Field, int]) -> bool:
    """Among prompts, `Total` is a label only if it is the prompt and what follows is numbers."""
    label, *rest = (cell for cell in row if cell.strip())
    if Field.PROMPT in found and not (rest and all(cell.strip()[0].isdigit() for cell in rest)):
        return False
    return bool(_TOTAL.fullmatch(label)) and (
        Field.PROMPT not in found or row[found[Field.PROMPT]].strip() in ("", label.strip())
    )
