"""From records, as JSON and its kin hold them, to columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from harness.workload.columns import (
    BATCH_ROWS,
    OPTIONAL_FIELDS,
    Batch,
    Chosen,
    Column,
    Field,
    field_of,
)
from harness.workload.formats.agent_logs import Numbered, Record, is_weka
from harness.workload.formats.nesting import Flattener
from harness.workload.limits import MAX_COLUMNS, check_limit
from harness.workload.matching import batch_of, has_requests, recognise
from splitserve.errors import BadInput

Part = list[tuple[int, Any]]
_MOST_OTHERS = 100_000  # records in batches that have no request
_WRAPPERS = ("data", "rows", "records", "requests", "samples", "examples", "items", "train")


def batches_of(
    parts: Iterable[Part], unit: str, chosen: Chosen, notes: list[str]
) -> Iterator[Batch]:
    """Each part has numbered records. One that is not an object is a prompt by itself."""
    refusal, has_rows, left_out = None, False, list[int]()
    for numbered in _flat_parts(parts, Flattener(chosen)):
        places, records = zip(*numbered, strict=True)
        check_limit(max(map(len, records)), MAX_COLUMNS, "columns")
        names = [name for name in dict.fromkeys(chain(*records)) if isinstance(name, str)]
        check_limit(len(names), MAX_COLUMNS, "columns")
        try:
            batch = batch_of(names, chosen, partial(_column, names, records, places, unit))
        except BadInput as error:
            refusal = refusal or (type(error)(f"{unit} {places[0]}: {error}") if names else None)
            left_out += places
            if refusal and (has_requests(recognise(names, chosen)) or len(left_out) > _MOST_OTHERS):
                raise BadInput(f"{unit} {places[0]}: {error}") from error
            continue
        _fill_from_other_names(batch, records, names)
        if Field.PROMPT_TOKENS in batch:
            batch = _only_requests(batch, left_out)
        has_rows = True
        yield batch
    if refusal and not has_rows:
        raise refusal
    if left_out and has_rows:
        notes.append(
            f"Left out {len(left_out):,} records without the lengths of a request, such as failed "
            f"ones; the first is {unit} {min(left_out)}."
        )


def records_in(document: Any, chosen: Chosen) -> Iterable[Any]:
    """The records of a list, of an object around a list, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list | tuple) else [document]
    check_limit(len(document), MAX_COLUMNS, "columns")
    names = [name for name in document if isinstance(name, str)]
    lists = [name for name in names if isinstance(document[name], list)]
    if {"columns", "data"} <= set(lists):  # pandas' `orient="split"`
        heads = [str(name) for name in document["columns"]]
        rows = document["data"]
        return (
            dict(zip(heads, row, strict=False)) if isinstance(row, list) else row for row in rows
        )
    used = [
        names[i]
        for field, i in recognise(names, chosen).items()
        if field not in OPTIONAL_FIELDS or isinstance(document[names[i]], list | dict)
    ]
    if is_weka(document) or ("session_id" in document and not used):
        return [document]
    if not used:
        wrappers = [name for name in lists if name.lower() in _WRAPPERS] or lists
        return document[wrappers[0]] if len(wrappers) == 1 else [document]
    columns = [document[name] for name in used]
    if all(isinstance(column, dict) for column in columns):  # pandas' default
        return ({name: document[name].get(row) for name in used} for row in columns[0])
    if all(isinstance(column, list) for column in columns) and not _is_one_prompt(document, used):
        if len({len(column) for column in columns}) > 1:
            raise BadInput(f"its columns {', '.join(used)} differ in length")
        if len(used) == 1 and columns[0] and isinstance(columns[0][0], dict):
            return list(columns[0])
        return (dict(zip(used, row, strict=True)) for row in zip(*columns, strict=True))
    return [document]


def _is_one_prompt(document: Record, used: list[str]) -> bool:
    """Whether a lone list is one request's messages or token ids, rather than a column."""
    first = next(iter(document[used[0]]), None)
    if isinstance(first, dict):
        return "role" in first or "from" in first
    return isinstance(first, int) and Field.PROMPT in recognise(used[:1], {})


def in_batches(items: Numbered) -> Iterator[Part]:
    items = iter(items)
    return iter(lambda: list(islice(items, BATCH_ROWS)), [])


def _flat_parts(parts: Iterable[Part], flattener: Flattener) -> Iterator[Part]:
    for part in filter(None, parts):
        if flattener.are_flat([item for _, item in part]):
            yield part
        else:
            yield from in_batches(
                (at, row) for at, item in part for row in flattener.rows(item, at)
            )


def _column(
    names: list[str], records: Sequence[Record], places: Sequence[int], unit: str, position: int
) -> Column:
    name = names[position]
    return Column(name, [record.get(name) for record in records], places, unit)


def _fill_from_other_names(batch: Batch, records: Sequence[Record], names: list[str]) -> None:
    """A file may have `messages` in some records and `prompt` in others, or two APIs' lengths."""
    used = {column.name for column in batch.values()}
    for field in batch.keys() & {Field.PROMPT, Field.PROMPT_TOKENS, Field.OUTPUT_TOKENS}:
        if None not in (column := batch[field]).cells:
            continue
        others = [name for name in names if name not in used and field_of(name) is field]
        if (position := recognise(others, {}).get(field)) is not None:
            cells = [
                record.get(others[position]) if cell is None else cell
                for cell, record in zip(column.cells, records, strict=True)
            ]
            batch[field] = replace(column, cells=cells)


def _only_requests(batch: Batch, left_out: list[int]) -> Batch:
    """A log has other events too, and requests that failed. Neither has a prompt and its answer."""
    lengths = [batch[f].cells for f in (Field.PROMPT_TOKENS, Field.OUTPUT_TOKENS) if f in batch]
    if None not in lengths[-1] or (len(lengths) == 1 and Field.PROMPT in batch):
        return batch
    left_out += [
        at
        for at, n in zip(batch[Field.PROMPT_TOKENS].places, lengths[-1], strict=True)
        if n is None
    ]
    rows = [row for row, cell in enumerate(lengths[-1]) if cell is not None]
    return {field: column.only(rows) for field, column in batch.items()}
