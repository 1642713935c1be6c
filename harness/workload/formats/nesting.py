"""From nested records to flat rows, one for each request.

`{"a": {"b": 1}}` gets a column `a.b`. Each object in a list of requests is a row, which also has
the columns around that list. Below the first level, only the usual keys and those that `--column`
names are opened, since logs hold much else that could be taken for a column.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from harness.workload.columns import Chosen, Field, field_of, path_of
from harness.workload.formats.agent_logs import Record, is_weka, weka_requests
from splitserve.errors import BadInput
from splitserve.files import MAX_DEPTH

_TURNS = {"turns", "payloads"}  # lists whose record is a session
_REQUESTS = {
    *_TURNS,
    *("requests", "instances"),
    *("experiments", "payload"),  # GenAI-Perf
    *("benchmarks", "successful"),  # guidellm
    *("resourceSpans", "scopeSpans", "spans"),  # OpenTelemetry
}
_OPENED = {
    *("body", "payload", "message", "attributes"),
    *("usage", "usageMetadata", "prompt_tokens_details", "input_tokens_details"),
}
_RUN_LENGTHS = "input_lens"
# The span of an agent repeats the sum of its requests' tokens.
_AGENT_SPANS = ("invoke_agent", "invoke_workflow")


class Flattener:
    def __init__(self, chosen: Chosen) -> None:
        paths = [path_of(name) for names in chosen.values() for name in names.split("+")]
        self._steps = {step for path in paths for step in path[:-1]}
        self._leaves = {path[-1] for path in paths}
        self._keys = {*_OPENED, *_REQUESTS, *self._steps, _RUN_LENGTHS}

    def opens(self, name: str) -> bool:
        """Whether a column may hold others: as objects, or as their JSON text."""
        return name in self._keys

    def are_flat(self, items: list[Any]) -> bool:
        """Much quicker to ask of a batch than to take each item's `rows`."""
        return (
            set(map(type, items)) == {dict}
            and self._keys.isdisjoint(chain(*items))
            and dict not in map(type, chain(*map(dict.values, items)))
        )

    def rows(self, item: Any, place: int, depth: int = 0) -> Iterator[Record]:
        if not isinstance(item, dict):
            yield {"prompt": item}
            return
        if is_weka(item):
            yield from weka_requests(item, place)
            return
        record: Record = {}
        lists: dict[str, list[Any]] = {}
        self._add(item, "", record, lists, depth)
        if record.get("attributes.gen_ai.operation.name") in _AGENT_SPANS:
            return
        if not lists:
            yield from _zipped(record)
            return
        key, inner = next(iter(lists.items()))
        around = {name: cell for name, cell in record.items() if self._is_read(name)}
        if key in _TURNS and all(field_of(name) is not Field.SESSION for name in around):
            around["session_id"] = place
        if key == "payload":  # GenAI-Perf puts each of a request's values in a list
            around = {k: v[0] if isinstance(v, list) and v else v for k, v in around.items()}
        for each in inner:
            yield from (around | row for row in self.rows(each, place, depth + 1))

    def _add(
        self, item: Record, prefix: str, record: Record, lists: dict[str, list[Any]], depth: int
    ) -> None:
        if depth > MAX_DEPTH:
            raise BadInput(f"it is nested more than {MAX_DEPTH} deep")
        for key, cell in item.items():
            name = f"{prefix}{key!s:.200}"
            is_opened = self.opens(key)
            if is_opened and isinstance(cell, str) and cell.startswith(("{", "[")):
                with suppress(ValueError, RecursionError):
                    cell = json.loads(cell)
            if is_opened and isinstance(cell, list) and cell:
                if key == "attributes":
                    cell = _attributes(cell)
                elif key in self._steps and any(map(str.isdecimal, self._steps | self._leaves)):
                    cell = {str(index): each for index, each in enumerate(cell)}
                elif self._are_requests(key, cell[0]):
                    lists[key] = cell
                    continue
            if isinstance(cell, dict) and cell.keys() == {"value", "unit"}:  # AIPerf's metrics
                record[f"{name} ({cell['unit']!s:.20})"] = cell["value"]
            elif isinstance(cell, dict) and (is_opened or not prefix):
                self._add(cell, f"{name}.", record, lists, depth + 1)
            else:
                record[name] = cell

    def _are_requests(self, key: str, first: Any) -> bool:
        if not isinstance(first, dict):
            return False
        is_message = not {"content", "value"}.isdisjoint(first)  # as a chat's `turns` may be
        return key in self._steps or (key in _REQUESTS and not is_message)

    def _is_read(self, name: str) -> bool:
        return field_of(name) is not None or "token" in name or path_of(name)[-1] in self._leaves


def _attributes(pairs: list[Any]) -> Record:
    """OpenTelemetry's `{"key": "a", "value": {"intValue": "1"}}`."""
    return {
        str(pair.get("key")): next(iter(pair["value"].values()), None)
        for pair in pairs
        if isinstance(pair, dict) and isinstance(pair.get("value"), dict)
    }


def _zipped(record: Record) -> Iterator[Record]:
    """SGLang's benchmark appends a line for each run, with a list for each column."""
    if not isinstance(lens := record.get(_RUN_LENGTHS), list):
        yield record
        return
    columns = {k: v for k, v in record.items() if isinstance(v, list) and len(v) == len(lens)}
    yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
