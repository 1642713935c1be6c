"""A child's output: bounded on disk, with its last lines at hand."""

import asyncio
import contextlib
import fcntl
import re
from collections import deque
from pathlib import Path
from typing import cast

MAX_LOG_BYTES = 4 * 2**20  # for each of two files
_MAX_LINE_BYTES = 2000
# A trickle of lines is left to gather in the pipe: waking for each would take a core from a child.
_GATHER_S = 0.05
_TRICKLE_BYTES = 2**15
_PIPE_BYTES = 2**18
_ESCAPE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
# Dynamo writes these for every request, whatever its log level.
_PER_REQUEST = re.compile(rb"\bINFO\b.*\brequest_id=")
# And these for each of our own health checks, while a worker loads.
_PER_POLL = re.compile(rb"tower_http::trace::on_failure: .*Status code: 503")
# Dynamo quotes a request that it cannot parse, and with it the prompt.
_QUOTED = re.compile(rb'\b(string|variant|field) (\\*"|`).*')
_ERROR = re.compile(r"^error: |^[\w.]*(Error|Exception)\b|\bERROR\b|: error: ")
# vLLM's last exception only points at that of its engine's process.
_POINTS_ABOVE = "See root cause above"


class Log(asyncio.Protocol):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tail: deque[str] = deque(maxlen=200)
        self.ended = asyncio.Event()
        self._partial = b""
        self._pipe: asyncio.ReadTransport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipe = cast(asyncio.ReadTransport, transport)
        with contextlib.suppress(OSError):  # a user's pipes have a limit in total
            fcntl.fcntl(transport.get_extra_info("pipe"), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def data_received(self, data: bytes) -> None:
        if self._pipe and len(data) < _TRICKLE_BYTES:
            self._pipe.pause_reading()
            asyncio.get_running_loop().call_later(_GATHER_S, self._pipe.resume_reading)
        *lines, partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._partial = partial[:_MAX_LINE_BYTES]
        self._keep(lines)

    def connection_lost(self, error: Exception | None) -> None:
        self._keep([self._partial])
        self.ended.set()

    def last_error(self) -> str:
        """The child's own account of its failure."""
        errors = [line for line in self.tail if _ERROR.search(line) and _POINTS_ABOVE not in line]
        return (errors or list(self.tail) or ["it wrote nothing"])[-1].removeprefix("error: ")

    def _keep(self, lines: list[bytes]) -> None:
        plain = (_ESCAPE.sub(b"", line[:_MAX_LINE_BYTES]) for line in lines if line.strip())
        kept = [
            _QUOTED.sub(rb"\1 ...", line)
            for line in plain
            if not (_PER_REQUEST.search(line) or _PER_POLL.search(line))
        ]
        if not kept:
            return
        self.tail.extend(line.decode(errors="replace") for line in kept)
        with contextlib.suppress(OSError):  # a full disk must not stop the serving
            with self.path.open("ab") as file:
                file.write(b"\n".join(kept) + b"\n")
                is_full = file.tell() > MAX_LOG_BYTES
            if is_full:
                self.path.replace(self.path.with_suffix(".log.1"))
