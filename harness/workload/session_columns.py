"""The columns that say which session a row is of, and how its turns are spaced."""

from array import array

import numpy as np

from harness.workload.columns import Batch, Field
from harness.workload.numbers import NumberReader
from harness.workload.optional_columns import filled, is_blank, unit_s
from harness.workload.sessions import SessionLog
from harness.workload.workload import Lengths, Seconds

_NUMBERS = (Field.OFFSET, Field.DURATION, Field.DELAY, Field.SHARED_TOKENS)


class SessionReader:
    """A session or a thread is named by its first row."""

    def __init__(self) -> None:
        self._numbers = {f: NumberReader(whole=f is Field.SHARED_TOKENS) for f in _NUMBERS}
        self._values: dict[Field, list[tuple[int, Seconds]]] = {field: [] for field in _NUMBERS}
        self._first_rows: dict[str | tuple[int, str], int] = {}
        self._ids, self._threads = array("i"), array("i")

    def add(self, batch: Batch, size: int) -> None:
        rows = range(len(self._ids), len(self._ids) + size)
        if Field.SESSION not in batch:
            self._ids.extend(rows)
            self._threads.extend(rows)
            return
        agents = batch[Field.AGENT].cells if Field.AGENT in batch else [None] * size
        for row, name, agent in zip(rows, batch[Field.SESSION].cells, agents, strict=True):
            session = row if is_blank(name) else self._first_rows.setdefault(str(name).strip(), row)
            thread = session, "" if agent is None or is_blank(agent) else str(agent).strip()
            self._ids.append(session)
            self._threads.append(self._first_rows.setdefault(thread, row))
        for field in batch.keys() & _NUMBERS:
            mask, given = filled(batch[field])
            values = np.full(size, np.nan)
            values[mask] = self._numbers[field].read(given) * unit_s(given)
            self._values[field].append((rows.start, values))

    def log(
        self, times_s: Seconds | None, durations_s: Seconds, cache_reads: Lengths | None
    ) -> SessionLog | None:
        """None if no session has two turns."""
        ids = np.frombuffer(self._ids, np.int32)
        is_first = ids == np.arange(len(ids))
        if is_first.all():
            return None
        shared = np.nan_to_num(self._column(Field.SHARED_TOKENS)).clip(0, 2**30)
        if not shared.any() and cache_reads is not None:
            shared[:] = np.median(cache_reads[is_first])  # which only other sessions can have left
        stated_s = self._column(Field.DURATION)
        return SessionLog(
            ids=ids,
            threads=np.frombuffer(self._threads, np.int32),
            starts_s=self._column(Field.OFFSET) if times_s is None else times_s,
            durations_s=np.where(np.isnan(durations_s), stated_s, durations_s),
            pauses_s=self._column(Field.DELAY),
            shared_tokens=shared.astype(np.int32) if shared.any() else None,
        )

    def _column(self, field: Field) -> Seconds:
        column = np.full(len(self._ids), np.nan)
        for first_row, values in self._values[field]:
            column[first_row : first_row + len(values)] = values
        return column
