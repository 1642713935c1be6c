"""Columns that only some rows fill: a limit on the answer, and the delay of a later turn."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.workload.columns import Batch, Column, Field
from harness.workload.context import MAX_TOKENS
from harness.workload.numbers import NumberReader
from harness.workload.workload import Lengths, Seconds

_UNITS_S = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9, "delay": 1e-3}
_BLANK = ("", "none", "null", "nan", "inf", "n/a", "<na>")


def is_blank(cell: object) -> bool:
    return str(cell).strip().lower() in _BLANK


def filled(column: Column) -> tuple[NDArray[np.bool_], Column]:
    """Which cells have a value, and those cells."""
    mask = np.array([not is_blank(cell) for cell in column.cells])
    return mask, column.only(np.flatnonzero(mask).tolist())


def numbers_in(reader: NumberReader, column: Column | None, size: int) -> NDArray[np.float64]:
    """0 where a row has none."""
    numbers = np.zeros(size)
    if column is not None:
        mask, given = filled(column)
        numbers[mask] = reader.read(given)
    return numbers.clip(0)


def unit_s(column: Column) -> float:
    """Seconds, unless the name ends with another unit. AIPerf's bare `delay` is in ms."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column.name) or [""]
    return _UNITS_S.get(words[-1].lower(), 1)


class LimitReader:
    """Each row's limit under either of OpenAI's names; the newer wins, as in that API."""

    def __init__(self) -> None:
        self._numbers = NumberReader(whole=True)
        self._batches: list[Lengths] = []

    def add(self, batch: Batch, size: int) -> None:
        newer = numbers_in(self._numbers, batch.get(Field.MAX_COMPLETION_TOKENS), size)
        older = numbers_in(self._numbers, batch.get(Field.MAX_TOKENS), size)
        self._batches.append(np.where(newer, newer, older).clip(max=MAX_TOKENS).astype(np.int32))

    def limits(self) -> Lengths | None:
        """0 for a row that has none."""
        limits = np.concatenate(self._batches)
        return limits if limits.any() else None


class DelayReader:
    """AIPerf's later turns have no time, but a delay in ms after their conversation's last."""

    def __init__(self) -> None:
        self._numbers = NumberReader(whole=False)
        self._last_row: dict[Any, int] = {}
        self._turns: list[tuple[int, int | None, float]] = []  # row, the row before, delay in s

    def add(self, batch: Batch, has_time: NDArray[np.bool_], first_row: int) -> None:
        size = len(has_time)
        sessions = batch[Field.SESSION].cells if Field.SESSION in batch else [None] * size
        delays = batch.get(Field.DELAY) if not has_time.all() else None
        delays_s = numbers_in(self._numbers, delays, size) * (unit_s(delays) if delays else 0)
        for index, session in enumerate(map(str, sessions)):
            row = first_row + index
            if not has_time[index]:
                self._turns.append((row, self._last_row.get(session), delays_s[index]))
            self._last_row[session] = row

    def completed(self, given_s: Seconds) -> Seconds | None:
        """All rows' times, from those given. None if some conversation's start has no time."""
        times_s = np.empty(len(given_s) + len(self._turns))
        times_s[np.delete(np.arange(len(times_s)), [turn[0] for turn in self._turns])] = given_s
        for row, before, delay_s in self._turns:
            if before is None:
                return None
            times_s[row] = times_s[before] + delay_s
        return times_s
