"""A CSV file of traffic over time: a rate on each row, and perhaps the mean lengths."""

import csv
import re
from pathlib import Path

import numpy as np

from harness.autoscale.traffic import Rates
from harness.plan.costs.steady import Floats
from harness.text_file import check_size, normalized, open_bytes, read_text
from harness.workload.columns import Column
from harness.workload.context import MAX_TOKENS
from harness.workload.limits import MAX_FILE_BYTES
from harness.workload.numbers import NumberReader
from harness.workload.prefixes import Rows
from harness.workload.times import TimeReader
from splitserve.errors import BadInput

_MOST_BYTES, _HEAD_BYTES = 2**26, 2**14
_HEADER_WITHIN_LINES = 20
_MOST_QPS = 1e6
_MAY_BE_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
# Without case, spaces or marks. Any other unit in a name makes it unknown, and not misread.
_NAMES = {
    "start_s": r"(start|time|starttime|timestamp|datetime|date|t|)(s|sec|seconds|ms|utc)|"
    r"start|time|starttime|timestamp|datetime|date|t",
    "requests_per_s": r"(rate)?(qps|rps|(requests|req|queries)(per)?(s|sec|second))|(request)?rate",
    "mean_prompt_tokens": r"(mean|avg|average)?((prompt|input)(tokens|length|len)|isl)",
    "mean_output_tokens": r"(mean|avg|average)?((output|answer|completion)(tokens|length|len)|osl)",
}


def has_rates(path: Path) -> bool:
    """Otherwise it may be a trace, with a row for each request."""
    try:
        check_size(path, MAX_FILE_BYTES)
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
    except (BadInput, OSError, EOFError) as error:
        raise BadInput(f"--rates {path}: {getattr(error, 'strerror', '') or error}") from error
    return _header(head.replace(b"\0", b"").decode(errors="ignore").splitlines()) is not None


def read_rates(path: Path) -> Rates:
    """A row with no rate, or an empty length, is a gap: the rows around it are joined."""
    lines = read_text(path, _MOST_BYTES).split("\n")
    try:
        columns = _columns(lines)
        times = TimeReader(bare_unit_s=1)
        times.add(columns["start_s"])
        times_s = times.seconds()
        order = np.argsort(times_s, kind="stable")
        if len(twins := np.flatnonzero(np.diff(times_s[order]) == 0)):
            why = "as on another row: give each time one row, with the sum of its rates"
            raise columns["start_s"].refusal(int(order[twins[0] + 1]), why)
        qps = _numbers(columns["requests_per_s"], 0, _MOST_QPS)
        if not qps.any():
            raise BadInput("every rate is 0")
        prompts, answers = (
            _lengths(columns[name], times_s, qps, order) if name in columns else None
            for name in ("mean_prompt_tokens", "mean_output_tokens")
        )
    except (BadInput, csv.Error) as error:
        raise BadInput(f"--rates {path}: {error}") from error
    return Rates(times_s[order], qps[order], prompts, answers)


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Its index, its separator and its names."""
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in ",;\t|":
            names = [name.strip(' "\r') for name in line[:_HEAD_BYTES].split(separator)]
            if len(names) > 1 and "requests_per_s" in map(_meaning, names):
                return index, separator, names
    return None


def _meaning(name: str) -> str | None:
    plain = re.sub(r"[\W_]", "", normalized("NFKC", name[:100]).casefold())
    return next((key for key, form in _NAMES.items() if re.fullmatch(form, plain)), None)


def _columns(lines: list[str]) -> dict[str, Column]:
    if (header := _header(lines)) is None:
        raise BadInput("it has no column requests_per_s")
    index, separator, names = header
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if (key := _meaning(name)) and places.setdefault(key, place) != place:
            raise BadInput(
                f"columns {names[places[key]]!r} and {name!r} are both {key}: rename one"
            )
    if "start_s" not in places:
        raise BadInput("it has no column start_s, with each row's time in seconds or as a date")
    rows = {}
    reader = csv.reader(lines[index + 1 :], delimiter=separator, skipinitialspace=True)
    for cells in reader:
        number, cells = index + 1 + reader.line_num, [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise BadInput(f"line {number} has {len(cells)} cells and the header has {len(names)}")
        cells += [""] * len(names)
        if _is_filled(cells[places["requests_per_s"]]):
            rows[number] = cells
    if len(rows) < 2:
        raise BadInput("it needs at least two rows with a rate, since it ends at its last")
    columns = {
        key: Column(names[place], [cells[place] for cells in rows.values()], [*rows], "line")
        for key, place in places.items()
    }
    for column in columns.values():
        marked = [row for row, cell in enumerate(column.cells) if "," in cell or "." in cell]
        if marked and all(_MAY_BE_GROUPED.fullmatch(column.cells[row]) for row in marked):
            why = "where ',' may mark thousands or decimals: write numbers without thousands marks"
            raise column.refusal(marked[0], why)
    return columns


def _is_filled(cell: str) -> bool:
    return cell.casefold() not in ("", "nan", "null", "none", "n/a", "na", "-")


def _numbers(column: Column, least: float, most: float) -> Floats:
    numbers = NumberReader(whole=False).read(column)
    if (is_wrong := (numbers < least) | (numbers > most)).any():
        raise column.refusal(int(is_wrong.argmax()), f"which is not from {least:g} to {most:,.0f}")
    return numbers


def _lengths(column: Column, times_s: Floats, qps: Floats, order: Rows) -> Floats | None:
    """In order of time. An idle row's lengths mean nothing."""
    rows = [row for row in order.tolist() if qps[row] and _is_filled(column.cells[row])]
    if not rows:
        return None
    cells, places = ([each[row] for row in rows] for each in (column.cells, column.places))
    means = _numbers(Column(column.name, cells, places, column.unit), 1, MAX_TOKENS)
    return np.asarray(np.interp(times_s[order], times_s[rows], means))
