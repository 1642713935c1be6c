"""From records, as JSON and its kin hold them, to columns."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from harness.workload.columns import (
    BATCH_ROWS,
    OPTIONAL_FIELDS,
    Batch,
    Chosen,
    Column,
    Field,
    recognise,
    select,
)
from harness.workload.limits import MAX_COLUMNS, MAX_VALUES, check_limit
from splitserve.errors import BadInput

Record = dict[str, Any]
_WRAPPERS = ("data", "rows", "records", "requests", "samples", "examples", "items", "train")


def batches_of(items: Iterable[tuple[int, Any]], unit: str, chosen: Chosen) -> Iterator[Batch]:
    """`items` are numbered records. One that is not an object is a prompt by itself."""
    items = iter(items)
    while numbered := list(islice(items, BATCH_ROWS)):
        places, records = zip(*numbered, strict=True)
        if set(map(type, records)) != {dict} or _is_nested(records[0]):
            places, records = zip(*_flattened(numbered), strict=True)
        check_limit(max(map(len, records)), MAX_COLUMNS, "columns")
        names = [name for name in dict.fromkeys(chain(*records)) if isinstance(name, str)]
        check_limit(len(names), MAX_COLUMNS, "columns")
        if not names:
            continue
        try:
            found = select(names, chosen)
        except BadInput as error:
            raise BadInput(f"{unit} {places[0]}: {error}") from error
        batch = {
            field: Column(names[i], [record.get(names[i]) for record in records], places, unit)
            for field, i in found.items()
        }
        if Field.PROMPT in batch and None in batch[Field.PROMPT].cells:
            batch[Field.PROMPT] = _with_other_prompts(batch[Field.PROMPT], records, names, found)
        yield batch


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


def _is_nested(record: Record) -> bool:
    return "instances" in record or any(isinstance(value, dict) for value in record.values())


def _flattened(numbered: list[tuple[int, Any]]) -> Iterator[tuple[int, Record]]:
    num_values = 0
    for place, item in numbered:
        for record in _flatten(item):
            num_values += len(record)  # each instance repeats the keys around it
            check_limit(num_values, MAX_VALUES, "values in nested records")
            yield place, record


def _flatten(item: Any) -> Iterator[Record]:
    """`{"a": {"b": 1}}` gets a column `a.b`, and each of Self-Instruct's `instances` is a row."""
    if not isinstance(item, dict):
        yield {"prompt": item}
        return
    record: Record = {}
    for name, value in item.items():
        if isinstance(value, dict):
            record |= {f"{name!s:.200}.{inner}": each for inner, each in value.items()}
        else:
            record[name] = value
    instances = record.get("instances")
    if isinstance(instances, list) and instances and all(isinstance(i, dict) for i in instances):
        yield from (record | instance for instance in instances)
    else:
        yield record


def _with_other_prompts(
    column: Column, records: Iterable[Record], names: list[str], found: dict[Field, int]
) -> Column:
    """A file may have `messages` in some records and `prompt` in others."""
    others = [name for i, name in enumerate(names) if i not in found.values()]
    position = recognise(others, {}).get(Field.PROMPT)
    if position is None:
        return column
    cells = [
        record.get(others[position]) if cell is None else cell
        for cell, record in zip(column.cells, records, strict=True)
    ]
    return Column(column.name, cells, column.places, column.unit)
