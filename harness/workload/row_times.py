"""Each row's arrival: its own time, or a delay after the last turn of its conversation."""

import numpy as np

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
        self._num_rows += size
        self._num_timed += int(has_time.sum())

    def seconds(self, notes: list[str]) -> Seconds | None:
        times_s = self._times.seconds() if self._num_timed else None
        if times_s is not None and self._num_timed < self._num_rows:
            times_s = self._delays.completed(times_s)
        if times_s is None and self._num_timed:
            notes.append(
                "The times are not used, since not every conversation starts with a time: "
                "arrivals are Poisson."
            )
        return times_s
