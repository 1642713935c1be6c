"""The columns that say which session a row is of, and how its turns are spaced."""

import re
from array import array

import numpy as np

from harness.workload.columns import Batch, Column, Field
from harness.workload.numbers import NumberReader
from harness.workload.optional_columns import filled, is_blank
from harness.workload.sessions import SessionLog
from harness.workload.workload import Seconds

_NUMBERS = (Field.OFFSET, Field.DURATION, Field.DELAY, Field.SHARED_TOKENS)
_UNITS_S = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class SessionReader:
    def __init__(self) -> None:
        self._numbers = {f: NumberReader(whole=f is Field.SHARED_TOKENS) for f in _NUMBERS}
        self._values: dict[Field, list[tuple[int, Seconds]]] = {field: [] for field in _NUMBERS}
        self._id_of: dict[str, int] = {}
        self._ids = array("i")

    def add(self, batch: Batch, size: int) -> None:
        first_row = len(self._ids)
        if Field.SESSION not in batch:
            self._ids.extend(range(first_row, first_row + size))
            return
        for row, cell in enumerate(batch[Field.SESSION].cells, first_row):
            self._ids.append(
                row if is_blank(cell) else self._id_of.setdefault(str(cell).strip(), row)
            )
        for field in batch.keys() & _NUMBERS:
            mask, given = filled(batch[field])
            values = np.full(size, np.nan)
            values[mask] = self._numbers[field].read(given) * _unit(field, given)
            self._values[field].append((first_row, values))

    def log(self, times_s: Seconds | None) -> SessionLog | None:
        if not self._id_of:
            return None
        shared = np.nan_to_num(self._column(Field.SHARED_TOKENS)).clip(0, 2**30).astype(np.int32)
        return SessionLog(
            ids=np.frombuffer(self._ids, np.int32),
            starts_s=self._column(Field.OFFSET) if times_s is None else times_s,
            durations_s=self._column(Field.DURATION),
            pauses_s=self._column(Field.DELAY),
            shared_tokens=shared if shared.any() else None,
        )

    def _column(self, field: Field) -> Seconds:
        column = np.full(len(self._ids), np.nan)
        for first_row, values in self._values[field]:
            column[first_row : first_row + len(values)] = values
        return column


def _unit(field: Field, column: Column) -> float:
    """Seconds, unless the name ends with another unit. AIPerf's bare `delay` is in ms."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column.name) or [""]
    if field is Field.SHARED_TOKENS:
        return 1
    return _UNITS_S.get(words[-1].lower(), 1e-3 if words[-1].lower() == "delay" else 1)
