"""Each row's arrival: its own time, or a delay after the last turn of its conversation."""

import numpy as np
from numpy.typing import NDArray

from harness.workload.columns import Batch, Field, plain_name
from harness.workload.optional_columns import DelayReader, filled
from harness.workload.times import TimeReader
from harness.workload.workload import Seconds


class ArrivalReader:
    def __init__(self, first: Batch) -> None:
        names = {plain_name(column.name) for column in first.values()}
        self.takes_delays = Field.DELAY in first or Field.SESSION in first
        # Mooncake's and AIPerf's `timestamp` is in milliseconds, and does not say so.
        in_ms = "timestamp" in names and ("inputlength" in names or Field.DELAY in first)
        self._times = TimeReader(bare_unit_s=1e-3 if in_ms else 1)
        self._in_doubt = None
        if Field.SESSION in first and Field.TIME in first and not in_ms:  # else it is only scaled
            name = first[Field.TIME].name
            self._in_doubt = f"{name!r:.80} is taken to be in seconds: if not, add _ms to its name."
        self._ends = TimeReader(bare_unit_s=1e-3 if in_ms else 1)
        self._has_end: list[NDArray[np.bool_]] = []
        self._delays = DelayReader()
        self._num_rows = self._num_timed = 0
        self._saw_delay = False

    def add(self, batch: Batch, size: int) -> None:
        column, has_time = batch.get(Field.TIME), np.full(size, Field.TIME in batch)
        self._saw_delay |= Field.DELAY in batch
        if self.takes_delays:
            if column and self._saw_delay:
                has_time, column = filled(column)
            self._delays.add(batch, has_time, self._num_rows)
        if column and column.cells:
            self._times.add(column)
        has_end = np.zeros(size, bool)
        if Field.END_TIME in batch:
            has_end, ends = filled(batch[Field.END_TIME])
            if ends.cells:
                self._ends.add(ends)
        self._has_end.append(has_end)
        self._num_rows += size
        self._num_timed += int(has_time.sum())

    def durations_s(self, times_s: Seconds | None) -> Seconds:
        """From each row's time, as `seconds` gave it, to its end. NaN if it has none."""
        ends_s = np.full(self._num_rows, np.nan)
        if times_s is None or not (has_end := np.concatenate(self._has_end)).any():
            return ends_s
        ends_s[has_end] = self._ends.seconds()
        ends_s += self._ends.earliest_s - self._times.earliest_s - times_s
        return ends_s

    def seconds(self, notes: list[str]) -> Seconds | None:
        times_s = self._times.seconds() if self._num_timed else None
        if times_s is not None and self._num_timed < self._num_rows:
            times_s = self._delays.completed(times_s)
        if times_s is None and self._num_timed:
            notes.append(
                "The times are not used, since not every conversation starts with a time: "
                "arrivals are Poisson."
            )
        elif self._times.is_bare and self._in_doubt:
            notes.append(self._in_doubt)
        return times_s
