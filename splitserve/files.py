"""Stored files: written whole or not at all, and read back with their format checked."""

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from splitserve.errors import BadInput

T = TypeVar("T")

FORMAT = 1
MAX_JSON_BYTES = 2**26
MAX_JSON_VALUES = 2_000_000
JSON_MARKS = ",:[{"  # one comes before each key and value, which take far more memory than text
MAX_DEPTH = 64  # far below the depth at which code that walks a document runs out of stack


class _Versioned(msgspec.Struct):
    format: int


def cache_dir() -> Path:
    """Where derived data lives. Deleting it loses nothing but time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "splitserve"


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def write_json(path: Path, document: object) -> None:
    write_atomically(path, to_json(document))


def read_json(path: Path, kind: type[T]) -> T:
    """Read a document of ours, which has a top-level `format`."""
    content = read_json_bytes(path)
    try:
        check_depth(msgspec.json.decode(content))
        found = msgspec.json.decode(content, type=_Versioned).format
        if found != FORMAT:
            raise BadInput(f"{path} has format {found}; this splitserve reads format {FORMAT}")
        return msgspec.json.decode(content, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged, or is not a splitserve file: {error}") from error


def read_json_bytes(path: Path) -> bytes:
    """The content of a JSON file that is small enough to be parsed whole."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInput(f"{path} is a folder, a pipe or a device: give a file")
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_JSON_BYTES:
        raise BadInput(f"{path} has more than the limit of {MAX_JSON_BYTES:,} bytes")
    if sum(map(content.count, JSON_MARKS.encode())) > MAX_JSON_VALUES:
        raise BadInput(f"{path} has more than the limit of {MAX_JSON_VALUES:,} values")
    return content


def check_depth(document: object) -> None:
    """Raise ValueError if its lists and tables are nested beyond `MAX_DEPTH`."""
    level: list[Any] = [[document]]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in inner for each in some if isinstance(each, dict | list)]
        if not level:
            return
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
