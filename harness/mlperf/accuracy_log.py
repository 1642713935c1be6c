"""LoadGen's accuracy log, and the checks of TEST06 on it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from harness.mlperf.logs import ACCURACY_FILE
from harness.text_file import read_text
from splitserve.errors import BadInput

MAX_ACCURACY_BYTES = 2**30
_MAX_ANSWERS = 1_000_000
CUT_MARK = "\n\n...\n\n"  # where MLPerf's own tool cuts a log for a submission

TokenType = Literal["int32", "int64"]
Ids = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Entry:
    sample: int
    token_ids: Ids
    first_ids: Ids | None  # what was reported as the first token; Offline reports none
    token_count: int | None


class Test06(msgspec.Struct, frozen=True, kw_only=True):
    """Whether what LoadGen was told of the answers, which its figures rest on, was true."""

    num_answers: int
    first_token: bool | None  # starts the answer; None in Offline
    eos: bool  # at most one ends it
    length: bool  # equals the count reported

    @property
    def passed(self) -> bool:
        return self.first_token is not False and self.eos and self.length

    def as_text(self) -> str:
        """The lines that MLCommons' submission checker looks for."""
        first_token = "Skipped" if self.first_token is None else self.first_token
        return (
            f"First token check pass: {first_token}\n"
            f"EOS check pass: {self.eos}\n"
            f"Sample length check pass: {self.length}\n"
            f"TEST06 verification {'complete' if self.passed else 'failed'}\n"
        )


class _Raw(msgspec.Struct):
    qsl_idx: Annotated[int, msgspec.Meta(ge=0)]
    data: str
    token_data: str | None = None
    token_count: int | None = None


def read_accuracy_log(path: Path, token_type: TokenType | None = None) -> list[Entry]:
    """Read a log, or the one in a folder. The width of its ids is found if it is not given."""
    path = path / ACCURACY_FILE if path.is_dir() else path
    text = read_text(path, MAX_ACCURACY_BYTES)
    if text.count("{") > _MAX_ANSWERS:
        raise BadInput(f"{path} has more than the limit of {_MAX_ANSWERS:,} answers")
    try:
        raws = msgspec.json.decode(text, type=list[_Raw])
    except (msgspec.MsgspecError, RecursionError) as error:
        if CUT_MARK in text.replace("\r", ""):
            raise BadInput(f"{path} was cut short for a submission: give the whole log") from error
        raise BadInput(f"{path} is not a whole LoadGen accuracy log: {error}") from error
    if not raws:
        raise BadInput(f"{path} holds no answers: it is the log of a performance run")
    answers = [_bytes(path, number, raw.data) for number, raw in enumerate(raws, 1)]
    width = {"int32": 4, "int64": 8, None: 8 if all(map(_is_wide, answers)) else 4}[token_type]

    def ids(number: int, content: bytes) -> Ids:
        if len(content) % width:
            raise BadInput(f"{path}, entry {number}: its data is not int{8 * width} token ids")
        return np.frombuffer(content, f"<i{width}").astype(np.int64)

    return [
        Entry(
            sample=raw.qsl_idx,
            token_ids=ids(number, answer),
            first_ids=ids(number, _bytes(path, number, raw.token_data)) if raw.token_data else None,
            token_count=raw.token_count,
        )
        for number, (raw, answer) in enumerate(zip(raws, answers, strict=True), 1)
    ]


def answers_of(entries: Sequence[Entry]) -> dict[int, Ids]:
    """By sample, in order. MLPerf scores the first answer to each."""
    return dict(sorted({entry.sample: entry.token_ids for entry in reversed(entries)}.items()))


def verify_test06(entries: Sequence[Entry], eos_ids: Collection[int], *, offline: bool) -> Test06:
    def starts_with_first(entry: Entry) -> bool:
        first = entry.first_ids
        return first is not None and np.array_equal(entry.token_ids[: len(first)], first)

    def ends_twice(entry: Entry) -> bool:
        return sum(int(token) in eos_ids for token in entry.token_ids[-2:]) == 2

    return Test06(
        num_answers=len(entries),
        first_token=None if offline else all(map(starts_with_first, entries)),
        eos=not any(map(ends_twice, entries)),
        length=all(entry.token_count == len(entry.token_ids) for entry in entries),
    )


def _bytes(path: Path, number: int, text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError as error:
        raise BadInput(f"{path}, entry {number}: its data is not hexadecimal") from error


def _is_wide(answer: bytes) -> bool:
    """Read as int32, every other word of an int64 answer is zero."""
    return len(answer) % 8 == 0 and not np.frombuffer(answer, "<i4")[1::2].any()
