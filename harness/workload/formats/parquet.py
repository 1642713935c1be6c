"""Parquet, a batch at a time and only the columns that are used."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from harness.text_file import open_bytes
from harness.workload.columns import BATCH_ROWS, Batch, Chosen, Column, select
from harness.workload.formats.records import batches_of
from harness.workload.limits import MAX_FILE_BYTES, MAX_ROWS, check_limit
from splitserve.errors import BadInput


def read_parquet(path: Path, chosen: Chosen) -> Iterator[Batch]:
    try:
        with open_bytes(path) as file:
            yield from _batches(pq.ParquetFile(file), chosen)
    except (pa.ArrowException, UnicodeError) as error:
        raise BadInput(f"it is a damaged Parquet file: {error}") from error


def _batches(file: Any, chosen: Chosen) -> Iterator[Batch]:
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    check_limit(file.metadata.num_rows, MAX_ROWS, "rows")
    check_limit(sum(group.total_byte_size for group in groups), MAX_FILE_BYTES, "bytes")
    names = file.schema_arrow.names
    if "instances" in names or any(map(pa.types.is_struct, file.schema_arrow.types)):
        records = (record for part in file.iter_batches(BATCH_ROWS) for record in part.to_pylist())
        yield from batches_of(enumerate(records, 1), "row", chosen)
        return
    used = {field: names[i] for field, i in select(names, chosen).items()}
    first = 1
    for part in file.iter_batches(BATCH_ROWS, columns=list(set(used.values()))):
        places = range(first, first + part.num_rows)
        first += part.num_rows
        yield {
            field: Column(name, _cells(part.column(name)), places, "row")
            for field, name in used.items()
        }


def _cells(array: Any) -> list[Any]:
    if pa.types.is_timestamp(array.type):  # as seconds since 1970
        since_us = array.cast(pa.timestamp("us", array.type.tz), safe=False).cast(pa.int64())
        return [None if us is None else us / 1e6 for us in since_us.to_pylist()]
    return list(array.to_pylist())
