"""A trace's times, whether numbers, clock times or dates in any usual spelling."""

import dataclasses
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import repeat
from operator import sub
from typing import Literal

import numpy as np
from dateutil.parser import parse

from harness.workload.columns import Column, plain_name
from harness.workload.numbers import NumberReader
from harness.workload.workload import Seconds
from splitserve.errors import BadInput

_DAY_S = 86400
_EPOCH = datetime(1970, 1, 1)
_DATED = re.compile(r":|[A-Za-z]{3}.*\d|\d[-/]\d|\d\.\d+\.\d{4}|\dT\d")
_STAMP = re.compile(
    r"(?P<date>[^:]*?)[\sT,_]*"
    r"(?:(?<!\d)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?:Z|UTC|GMT)?\s*(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?",
    re.IGNORECASE,
)
_SECONDS = re.compile(r":(?<=\d:\d\d:)([0-6]\d(?:[.,]\d{1,6})?)\d*([^\0]*)", re.ASCII)
_TYPED_UNIT = re.compile(r"[\d.,\s]+([mun]?s|sec|seconds)\s*")
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}


class TimeReader:
    """Takes a column batch by batch, because only all of it can settle what 01/02/2024 means."""

    def __init__(self, *, bare_unit_s: float) -> None:
        self._bare_unit_s = bare_unit_s
        self._day_first: list[Seconds] = []
        self._month_first: list[Seconds] = []
        self._numbers = NumberReader(whole=False)
        self._dated: bool | None = None
        self._name = ""
        self._suffix = ""  # a unit that is typed after each number
        self._doubt: BadInput | None = None
        # What `seconds` finds:
        self.is_bare = False  # numbers that show no unit
        self.earliest_s = 0.0  # on the column's own clock

    def add(self, column: Column) -> None:
        if self._dated is None:
            first = column.cells[0]
            self._dated = isinstance(first, datetime) or (
                isinstance(first, str) and bool(_DATED.search(first[:100]))
            )
            self._name = column.name
            if isinstance(first, str) and (typed := _TYPED_UNIT.fullmatch(first[:100])):
                self._dated, self._suffix, self._name = False, typed[1], typed[1]
        if not self._dated:
            if self._suffix:
                cells = [str(cell).strip().removesuffix(self._suffix) for cell in column.cells]
                column = dataclasses.replace(column, cells=cells)
            day_first = month_first = self._numbers.read(column)
        elif (iso := _iso_seconds(column.cells)) is not None:
            day_first = month_first = iso
        else:
            day_first, month_first = self._both_readings(column)
        self._day_first.append(day_first)
        self._month_first.append(month_first)

    def seconds(self) -> Seconds:
        """Each row's time since the earliest."""
        readings = [np.concatenate(each) for each in (self._day_first, self._month_first)]
        possible = [times - times.min() for times in readings if not np.isnan(times).any()]
        if not possible or not np.allclose(possible[0], possible[-1], rtol=0, atol=1e-3):
            assert self._doubt
            raise self._doubt
        times: Seconds = possible[0]
        self.earliest_s = next(float(each.min()) for each in readings if not np.isnan(each).any())
        if not self._dated:
            unit_s = self._unit_s(float(readings[0].min()))
            self.is_bare = unit_s is None
            self.earliest_s *= unit_s or self._bare_unit_s
            if unit_s is None:  # it may be days, as in a spreadsheet, so every digit counts
                return times * self._bare_unit_s
            times *= unit_s
        elif readings[0].max() < _DAY_S:  # clock times alone, which may pass midnight
            times = np.unwrap(times, period=_DAY_S)
            times -= times.min()
        return times.round(6)

    def _unit_s(self, earliest: float) -> float | None:
        for unit, seconds in _UNITS_S.items():
            named = plain_name(re.sub(r"[()\[\]]", "", self._name)).endswith(unit)
            if named or 1e9 < earliest * seconds < 1e10:  # a time since 1970 shows its unit
                return seconds
        return 1 if earliest > 1e9 else None

    def _both_readings(self, column: Column) -> tuple[Seconds, Seconds]:
        minutes, seconds = _without_seconds(column.cells)
        readings = {minute: _stamp_seconds(minute) for minute in set(minutes)}
        day_first, month_first = np.array([readings[minute] for minute in minutes]).T + seconds
        unread = np.isnan(day_first) & np.isnan(month_first)
        if unread.any():
            why = "which is not a time: write it like 2024-01-31 18:15:46.68, or in seconds"
            raise column.refusal(int(unread.argmax()), why)
        if self._doubt is None and (day_first != month_first).any():
            why = "and the file leaves open whether day or month is first: write it like 2024-01-31"
            self._doubt = column.refusal(int((day_first != month_first).argmax()), why)
        return day_first, month_first


def _iso_seconds(cells: Sequence[str]) -> Seconds | None:
    """The quick way, for a batch that is all ISO 8601, and all with a zone or all without."""
    try:
        stamps = list(map(datetime.fromisoformat, cells))
        epoch = _EPOCH if stamps[0].tzinfo is None else datetime.fromisoformat("1970-01-01T00:00Z")
        since = map(sub, stamps, repeat(epoch))
        return np.fromiter(map(timedelta.total_seconds, since), np.float64, len(stamps))
    except (ValueError, TypeError):
        return None


def _without_seconds(cells: Sequence[object]) -> tuple[list[str], Seconds]:
    """Many requests share a minute, which then needs reading only once."""
    texts = [
        str(cell).replace("\0", "") if isinstance(cell, str | datetime) else "" for cell in cells
    ]
    parts = _SECONDS.split("\0".join(texts))
    if len(parts) != 3 * len(texts) + 1:
        return texts, np.zeros(len(texts))
    seconds = " ".join(parts[1::3]).replace(",", ".").split()
    del parts[1::3]
    return "".join(parts).split("\0"), np.fromiter(map(float, seconds), np.float64)


def _stamp_seconds(text: str) -> tuple[float, float]:
    """Seconds since 1970 if the day comes first, and if the month does; NaN where it cannot."""
    text = text.strip()
    match = _STAMP.fullmatch(text) if 0 < len(text) < 100 else None
    if not match:
        return np.nan, np.nan
    date, hour, minute, second, half, zone, zone_minute = match.groups()
    hours = int(hour or 0)
    if half:
        hours = hours % 12 + (12 if half.upper() == "PM" else 0)
    minutes = hours * 60 + int(minute or 0)
    if zone:
        minutes -= int(zone) * 60 + int(zone[0] + (zone_minute or "0"))
    # Cut at microseconds, as `fromisoformat` does, so that every spelling gives the same time.
    clock_s = minutes * 60 + (float(second[:9].replace(",", ".")) if second else 0)
    day_first, month_first = _date_seconds(date)
    return day_first + clock_s, month_first + clock_s


@lru_cache(maxsize=1024)
def _date_seconds(date: str) -> tuple[float, float]:
    if not date:
        return 0, 0
    words = re.findall(r"[^\W_]+", date)
    if len(words) < 3:  # the library would fill in what is missing
        return np.nan, np.nan
    if not "".join(words).isdigit() or len(words[0]) == 4:
        return (_reading(words, None),) * 2
    return _reading(words, "day"), np.nan if "." in date else _reading(words, "month")


def _reading(words: list[str], first: Literal["day", "month"] | None) -> float:
    try:
        date = parse(" ".join(words), default=_EPOCH, dayfirst=first == "day", ignoretz=True)
    except (ValueError, OverflowError):
        return np.nan
    is_swapped = first and getattr(date, first) != int(words[0])  # the library's second try
    return np.nan if is_swapped else (date - _EPOCH).total_seconds()
