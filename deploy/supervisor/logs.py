"""A child's log, and its last lines, which explain a failure."""

import asyncio
import re
import subprocess
import sys
from collections import deque
from pathlib import Path

from deploy.supervisor import log_writer

_ERROR = re.compile(r"^error: |^[\w.]*(Error|Exception)\b|\bERROR\b|: error: ")
# vLLM's last exception only points at that of its engine's process.
_POINTS_ABOVE = "See root cause above"


def start_log_writer(path: Path) -> subprocess.Popen[bytes]:
    """Its input is for a child's output. It echoes what it keeps, and ends when its input does."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", log_writer.__file__, str(path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-Z stops only the supervisor
    )


class Log(asyncio.Protocol):
    """Reads a log writer's echo."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tail: deque[str] = deque(maxlen=200)
        self.ended = asyncio.Event()
        self._partial = b""

    def data_received(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        self.tail.extend(line.decode(errors="replace") for line in lines)

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()

    def last_error(self) -> str:
        """The child's own account of its failure."""
        errors = [line for line in self.tail if _ERROR.search(line) and _POINTS_ABOVE not in line]
        return (errors or list(self.tail) or ["it wrote nothing"])[-1].removeprefix("error: ")
