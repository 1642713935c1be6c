"""Numbers as people write them: `1234`, `1,234`, `1.234,5`, `1 234`, `1.2e3`."""

import re

import numpy as np
from numpy.typing import NDArray

from harness.text_file import normalized
from harness.workload.columns import Column
from harness.workload.context import MAX_TOKENS
from harness.workload.workload import Lengths

# These work on a batch's cells joined by `_JOIN`, which is far quicker than a call for each cell.
_JOIN = "\0"
_GROUP = r"(?<=\d){}(?=\d{{3}}(?!\d))"
_SPACE_GROUP = re.compile(_GROUP.format("[ '\u2019]"))
# A mark is surely decimal if three digits do not follow it, or cannot be grouped before it.
_DECIMAL = re.compile(r"([.,])(?!\d{3}(?![\deE]))|(?:\d{4}|(?<![\d.,])0|[.,]\d{3}(?=[.,]))([.,])")
_MARKED = re.compile(r"[.,]")
_GREATEST = 1e20  # more than the nanoseconds since 1970


class NumberReader:
    """Reads one column batch by batch, and holds all of it to one decimal mark."""

    def __init__(self, *, whole: bool) -> None:
        self._whole = whole
        self._decimal: str | None = None

    def read(self, column: Column) -> NDArray[np.float64]:
        kinds = set(map(type, column.cells))
        if not kinds <= {int, float, str}:
            index = next(i for i, c in enumerate(column.cells) if type(c) not in (int, float, str))
            raise column.refusal(index, "where a number should be")
        cells = self._in_plain_notation(column) if str in kinds else column.cells
        try:
            numbers = np.fromiter(map(float, cells), np.float64, len(cells))
        except (ValueError, OverflowError):
            numbers = np.array([_float_or_nan(cell) for cell in cells])
        if not (usable := np.abs(numbers) < _GREATEST).all():
            raise column.refusal(int(usable.argmin()), "where a number should be")
        return numbers

    def _in_plain_notation(self, column: Column) -> list[str]:
        text = _JOIN.join(map(str, column.cells))
        if text.count(_JOIN) >= len(column.cells):
            text = _JOIN.join(str(cell).replace(_JOIN, "") for cell in column.cells)
        if not text.isascii() or " " in text or "'" in text:
            text = _SPACE_GROUP.sub("", normalized("NFKC", text))
        if "." in text or "," in text:
            self._decimal = self._decimal or _decimal_mark(column, text, self._whole)
            if (group := "," if self._decimal == "." else ".") in text:
                text = re.sub(_GROUP.format(re.escape(group)), "", text).replace(group, "?")
            text = text.replace(",", ".")
        return text.split(_JOIN)


class LengthReader:
    def __init__(self) -> None:
        self._numbers = NumberReader(whole=True)
        self._batches: list[Lengths] = []

    def add(self, column: Column) -> Lengths:
        numbers = self._numbers.read(column)
        wrong = (numbers < 0) | (numbers > MAX_TOKENS) | (numbers != np.rint(numbers))
        if wrong.any():
            why = f"which is not a whole number of tokens from 0 to {MAX_TOKENS:,}"
            raise column.refusal(int(wrong.argmax()), why)
        self._batches.append(numbers.astype(np.int32))
        return self._batches[-1]

    def lengths(self) -> Lengths | None:
        return np.concatenate(self._batches) if self._batches else None


def _float_or_nan(cell: str | float) -> float:
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return np.nan


def _decimal_mark(column: Column, text: str, whole: bool) -> str:
    """Whether the column's `.` or its `,` is the decimal mark, going by all its cells."""
    other = {".": ",", ",": "."}
    if sure := _DECIMAL.search(text):
        mark = sure[1] or sure[2]
        return other[mark] if sure[0][0] == mark and len(sure[0]) > 1 else mark  # 1,234,567
    cells = text.split(_JOIN)
    marked = [i for i, cell in enumerate(cells) if _MARKED.search(cell)]
    mark = "." if "." in cells[marked[0]] else ","
    all_marked = len(marked) + cells.count("0") == len(cells)
    if whole and not (all_marked and all(cells[i].rstrip().endswith("000") for i in marked)):
        return other[mark]  # tokens come in whole numbers
    if not whole and all_marked:
        return mark  # the other reading would only change the unit
    raise column.refusal(
        marked[0],
        f"where {mark!r} may mark thousands or decimals: write numbers without thousands marks",
    )
