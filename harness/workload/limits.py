"""How much a workload file may hold. docs/workloads.md states the main limits."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import TypeVar

from harness.text_file import TextFile, open_bytes
from splitserve.errors import BadInput

S = TypeVar("S", bound=Sized)

MAX_FILE_BYTES = 2**29  # unpacked; MLPerf's largest file, cnn_eval.json, is about half of it
MAX_FILES, MAX_FOLDER_BYTES = 100_000, 2**32
MAX_ROWS = 5_000_000
MAX_LINES = 20_000_000
MAX_ROW_CHARACTERS = 32_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 200_000_000  # of a CSV or Parquet file
MAX_VALUES = 20_000_000  # that are held at once, as those of a JSON document may be
MAX_PROMPTS = 200_000
MAX_MESSAGES = 3_000_000
MAX_CHARACTERS = 64_000_000  # of all the text that is tokenized
MAX_TOKEN_IDS = 64_000_000
PART_SIZE = 2**22  # characters: a batch of large rows ends early, to bound its memory
_LINES_AROUND_ROWS = 100  # a title, a header, a total


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise BadInput(f"it has more than the limit of {limit:,} {what}: use a part of it")


def check_lines(source: TextFile, *, row_a_line: bool) -> None:
    """Refuse too long a file at once, and not after parsing up to the limit."""
    with open_bytes(source.path) as file:
        num_lines = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    check_limit(num_lines, MAX_LINES, "lines")
    if row_a_line and num_lines > MAX_ROWS + _LINES_AROUND_ROWS:
        for count, _ in enumerate(filter(str.strip, lines_of(source)), 1):
            if count > MAX_ROWS + _LINES_AROUND_ROWS:
                check_limit(count, MAX_ROWS, "rows")


def check_row(num_characters: int) -> None:
    check_limit(num_characters, MAX_ROW_CHARACTERS, "characters in one row")


def lines_of(source: TextFile) -> Iterator[str]:
    with source.open() as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if number > MAX_LINES or len(line) > MAX_ROW_CHARACTERS:
                check_limit(number, MAX_LINES, "lines")
                check_row(len(line))
            yield line


def in_parts(items: Iterable[S], most_items: int) -> Iterator[list[S]]:
    """Lists of up to `most_items`, which end once their items' lengths pass `PART_SIZE`."""
    part: list[S] = []
    size = 0
    for item in items:
        part.append(item)
        size += len(item)
        if len(part) == most_items or size > PART_SIZE:
            yield part
            part, size = [], 0
    if part:
        yield part
