"""Parquet, a batch at a time and only the columns that are used."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.text_file import open_bytes
from harness.workload.columns import BATCH_ROWS, Batch, Chosen, Column
from harness.workload.formats.nesting import Flattener
from harness.workload.formats.records import batches_of, in_batches
from harness.workload.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_ROWS, MAX_TOKEN_IDS, check_limit
from harness.workload.matching import batch_of
from splitserve.errors import BadInput


def read_parquet(path: Path, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    try:
        with open_bytes(path) as file:
            yield from _batches(file, chosen, notes)
    except (pa.ArrowException, UnicodeError) as error:
        raise BadInput(f"it is a damaged Parquet file: {error}") from error


def _batches(content: Any, chosen: Chosen, notes: list[str]) -> Iterator[Batch]:
    file = pq.ParquetFile(content)
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    check_limit(file.metadata.num_rows, MAX_ROWS, "rows")
    check_limit(sum(group.total_byte_size for group in groups), MAX_FILE_BYTES, "bytes")
    names = file.schema_arrow.names
    if any(map(Flattener(chosen).opens, names)) or any(
        map(pa.types.is_struct, file.schema_arrow.types)
    ):
        _check_unpacked(content, groups, names)
        records = (record for part in file.iter_batches(BATCH_ROWS) for record in part.to_pylist())
        yield from batches_of(in_batches(enumerate(records, 1)), "row", chosen, notes)
        return
    used: set[str] = set()

    def note_used(position: int) -> Column:
        used.add(names[position])
        return Column(names[position], (), (), "row")

    batch_of(names, chosen, note_used)
    _check_unpacked(content, groups, list(used))
    first = 1
    for part in file.iter_batches(BATCH_ROWS, columns=list(used)):
        yield batch_of(names, chosen, partial(_column, part, names, first))
        first += part.num_rows


def _column(part: Any, names: list[str], first: int, position: int) -> Column:
    cells = _cells(part.column(names[position]))
    return Column(names[position], cells, range(first, first + len(cells)), "row")


def _check_unpacked(content: Any, groups: list[Any], names: list[str]) -> None:
    """A file's own sizes count a repeated value once, so a few bytes can stand for gigabytes."""
    inside = tuple(f"{name}." for name in names)
    chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
    chunks = [each for each in chunks if f"{each.path_in_schema}.".startswith(inside)]
    num_values: Counter[str] = Counter()
    for each in chunks:
        num_values[each.path_in_schema] += each.num_values
    check_limit(max(num_values.values(), default=0), MAX_TOKEN_IDS, "values in one column")
    check_limit(num_values.total(), MAX_CELLS, "cells")
    texts = [each for each in chunks if each.physical_type == "BYTE_ARRAY"]
    repeating = sorted({each.path_in_schema for each in texts if each.has_dictionary_page})
    file, num_bytes = pq.ParquetFile(content, read_dictionary=repeating), 0
    for index in range(len(groups)) if repeating else ():
        for column in file.read_row_group(index, columns=repeating).columns:
            num_bytes += sum(map(_text_bytes, column.chunks))
        check_limit(num_bytes, MAX_FILE_BYTES, "bytes when unpacked")


def _text_bytes(array: Any) -> int:
    if pa.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    if pa.types.is_nested(array.type):
        return _text_bytes(array.values)
    if not pa.types.is_dictionary(array.type):
        return int(array.nbytes)
    return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)


def _cells(array: Any) -> list[Any]:
    if pa.types.is_timestamp(array.type):  # as seconds since 1970
        since_us = array.cast(pa.timestamp("us", array.type.tz), safe=False).cast(pa.int64())
        return [None if us is None else us / 1e6 for us in since_us.to_pylist()]
    return list(array.to_pylist())
