"""The folder by which a deployment is found: its lock, its control socket and its logs."""

import asyncio
import contextlib
import fcntl
import os
import stat
from pathlib import Path
from typing import IO, Self

from deploy.supervisor.control import SOCKET, Obey, serve_control
from splitserve.errors import BadInput

_LOCK = ".lock"
_PRIVATE = 0o700
_CHECK_S = 1.0


class StateFolder:
    """Serving needs nothing in it, and if it is deleted it is made again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.log_dir = path / "logs"
        self._lock = self._take_lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._is_ours():
                (self._path / SOCKET).unlink(missing_ok=True)

    async def answer_commands(self, obey: Obey) -> None:
        """Until cancelled. While another deployment holds the folder, it is left to that one."""
        while True:
            with contextlib.suppress(BadInput, OSError):
                if not self._is_ours():
                    old, self._lock = self._lock, self._take_lock()
                    old.close()
                with contextlib.closing(await serve_control(self._path, obey)):
                    while self._is_ours() and (self._path / SOCKET).exists():
                        await asyncio.sleep(_CHECK_S)
                continue
            await asyncio.sleep(_CHECK_S)

    def _is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), (self._path / _LOCK).stat())
        except OSError:
            return False

    def _make_folders(self) -> None:
        """For their owner alone. A folder that serves other ends too keeps its mode."""
        self._path.mkdir(_PRIVATE, parents=True, exist_ok=True)
        self.log_dir.mkdir(_PRIVATE, exist_ok=True)
        status = self._path.stat()
        is_shared = status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX
        if not is_shared and set(os.listdir(self._path)) <= {_LOCK, SOCKET, self.log_dir.name}:
            for folder in (self._path, self.log_dir):
                folder.chmod(_PRIVATE)
        (self._path / _LOCK).touch(0o600)

    def _take_lock(self) -> IO[str]:
        try:
            self._make_folders()
            lock = (self._path / _LOCK).open("a")
        except OSError as error:
            raise BadInput(f"cannot use {self._path} for a deployment: {error.strerror}") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            lock.close()
            raise BadInput(
                f"a deployment is already running in {self._path}: stop it, or pass --state-dir"
            ) from error
        return lock
