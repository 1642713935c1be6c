"""Stored files: written whole or not at all, and read back with their format checked."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from splitserve.errors import BadInput

T = TypeVar("T")

FORMAT = 1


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
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def write_json(path: Path, document: object) -> None:
    write_atomically(path, to_json(document))


def read_json(path: Path, kind: type[T]) -> T:
    """Read a document of ours, which has a top-level `format`."""
    try:
        content = path.read_bytes()
        found = msgspec.json.decode(content, type=_Versioned).format
        if found != FORMAT:
            raise BadInput(f"{path} has format {found}; this splitserve reads format {FORMAT}")
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except msgspec.MsgspecError as error:
        raise BadInput(f"{path} is damaged, or is not a splitserve file: {error}") from error
