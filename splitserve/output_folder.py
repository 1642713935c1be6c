"""The one way in which a command writes its output. docs/report.md gives the rule.

`check` refuses, before the work starts, what the command may not replace. `write` and `remove`
lose nothing whatever was checked: a file that is not the command's own is moved to `earlier-N/`.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from splitserve.errors import BadInput
from splitserve.files import read_json, write_atomically, write_json

Name = str | Path  # relative to the folder, or a path that starts with `OutputFolder.path`


class _Record(msgspec.Struct, kw_only=True):
    format: int = 1
    # By name: the file's SHA-256, or two while it is being replaced, or none if it was adopted.
    files: dict[str, tuple[str, ...]]


def unused_path(folder: Path, stem: str) -> Path:
    names = (folder / f"{stem}-{number}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class OutputFolder:
    """One command's files in a folder, which is made by the first write or by `locked`.

    A command whose output is a single file gives that as `only`, and it has a record to itself.
    """

    def __init__(self, path: Path, command: str, *, only: str | None = None) -> None:
        self.path = Path(os.path.realpath(path))
        self._shown = path
        self._command = command
        self._record = self.path / f".splitserve-{only or command}.record"
        self._files = read_json(self._record, _Record).files if os.path.exists(self._record) else {}
        if any(Path(key).is_absolute() or ".." in Path(key).parts for key in self._files):
            raise BadInput(f"{self._record} is damaged: it names a file outside its folder")

    def predates_record(self, name: Name, is_ours: Callable[[Path], object]) -> bool:
        """Whether the command's main file is there unrecorded, as earlier releases left it.

        `is_ours` reads the file, and may raise BadInput.
        """
        with contextlib.suppress(BadInput):
            return self._key(name) not in self._files and bool(is_ours(self.path / name))
        return False

    def check(self, names: Iterable[Name], *, adopt: bool = False) -> None:
        """Refuse unless each of `names` is free, or the command's own and unchanged.

        With `adopt`, an unrecorded file passes too. It is kept when it is replaced.
        """
        nearest = next(each for each in (self.path, *self.path.parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise BadInput(f"cannot write to {self._shown}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise BadInput(f"cannot write to {self._shown}: permission denied")
        for key in map(self._key, names):
            if adopt and self._digest(key):
                self._files.setdefault(key, ())
            if obstacle := self._obstacle(key):
                raise BadInput(f"{obstacle}: move it away, or give another --out")

    def written(self) -> list[str]:
        """The names that the command has written here before."""
        return list(self._files)

    def write(self, name: Name, content: bytes | str) -> None:
        key = self._key(name)
        content = content.encode() if isinstance(content, str) else content
        new = hashlib.sha256(content).hexdigest()
        # An unchanged file keeps its date and its inode, which running containers have mounted.
        if self._digest(key) != new:
            if not self._is_own(key):
                self.set_aside(key)
            # Recorded first, so that the file is known whenever the command is killed.
            self._save({key: (*self._files.get(key, ()), new)})
            write_atomically(self.path / key, content)
        if self._files.get(key) != (new,):
            self._save({key: (new,)})

    def remove(self, name: Name) -> None:
        key = self._key(name)
        if self._is_own(key):
            (self.path / key).unlink()
        self.set_aside(key)

    def set_aside(self, name: Name) -> None:
        """Move a file or a folder, if it is there, to `earlier-N/`, and forget it."""
        key = self._key(name)
        if os.path.lexists(self.path / key):
            self._save({})  # what was adopted, for it may be known only by this file
            kept = self._aside / key
            kept.parent.mkdir(parents=True, exist_ok=True)
            (self.path / key).rename(kept)
            shown = self._shown / kept.relative_to(self.path)
            print(f"The earlier {key} is kept as {shown}", file=sys.stderr)
        if gone := [each for each in self._files if Path(each).is_relative_to(key)]:
            self._files = {each: self._files[each] for each in self._files.keys() - gone}
            self._save({})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other measurements out of the folder for as long as this process lives."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(f"another splitserve command is writing to {self._shown}") from None
            except OSError:
                pass  # some network file systems have no locks
            yield
        finally:
            os.close(descriptor)

    @cached_property
    def _aside(self) -> Path:
        return unused_path(self.path, "earlier")

    def _key(self, name: Name) -> str:
        return (self.path / name).relative_to(self.path).as_posix()

    def _obstacle(self, key: str) -> str | None:
        if not key.isprintable():
            raise BadInput(f"{key!r} is not a printable name: give another --out")
        for part in (*Path(key).parents[:-1], Path(key)):
            if (self.path / part).is_symlink():
                return f"{self._shown / part} is a symbolic link"
            if part != Path(key) and (self.path / part).is_file():
                return f"{self._shown / part} is not a folder"
        if not (self.path / key).exists():
            return None
        shown, command = self._shown / key, f"`splitserve {self._command}`"
        if key not in self._files:
            return f"{shown} exists, and {command} has no record of it"
        if self._files[key] and not self._is_own(key):
            return f"{shown} has changed since {command} wrote it"
        return None

    def _is_own(self, key: str) -> bool:
        return self._digest(key) in self._files.get(key, ())

    def _digest(self, key: str) -> str | None:
        """None unless it is a plain file that no link leads to."""
        path = self.path / key
        if os.path.realpath(path) != str(path) or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _save(self, changes: dict[str, tuple[str, ...]]) -> None:
        self._files |= changes
        write_json(self._record, _Record(files=dict(sorted(self._files.items()))))
