"""Copy a child's output to a bounded file, without the lines that hold prompts or say nothing.

It is a process of its own, so that a child never waits for a supervisor that is stopped or busy.
It imports only the standard library, so that it is small and quick.
"""

import contextlib
import fcntl
import os
import re
import select
import sys

MAX_LOG_BYTES = 4 * 2**20  # for each of two files
_MAX_LINE_BYTES = 2000
# A trickle of lines is left to gather in the pipe: waking for each would take a core from a child.
_GATHER_MS = 50
_TRICKLE_BYTES = 2**15
_PIPE_BYTES = 2**18
_ESCAPE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
# Dynamo writes the first for every request, whatever its log level, and the second for each of our
# own health checks while a worker loads.
_NOISE = re.compile(rb"\bINFO\b.*\brequest_id=|tower_http::trace::on_failure: .*Status code: 503")
# Dynamo quotes a request that it cannot parse, and with it the prompt.
_QUOTED = re.compile(rb'\b(string|variant|field) (\\*"|`).*')


def _kept(lines: list[bytes]) -> bytes:
    plain = (_ESCAPE.sub(b"", line[:_MAX_LINE_BYTES]) for line in lines if line.strip())
    return b"".join(
        _QUOTED.sub(rb"\1 ...", line) + b"\n" for line in plain if not _NOISE.search(line)
    )


def _write(path: str, text: bytes) -> None:
    if not text:
        return
    with contextlib.suppress(OSError):  # a full disk must not stop the serving
        with open(path, "ab") as file:
            file.write(text)
            is_full = file.tell() > MAX_LOG_BYTES
        if is_full:
            os.replace(path, f"{path}.1")
    with contextlib.suppress(OSError):  # the supervisor's copy is dropped if it is not reading
        os.write(1, text)


def main(path: str) -> None:
    os.umask(0o077)  # an engine may log anything
    for earlier in (path, f"{path}.1"):
        with contextlib.suppress(OSError):
            os.chmod(earlier, 0o600)
    os.set_blocking(1, False)
    for pipe in (0, 1):
        with contextlib.suppress(OSError):  # a user's pipes have a limit in total
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    partial = b""
    while data := os.read(0, _PIPE_BYTES):
        *lines, partial = (partial + data).replace(b"\r", b"\n").split(b"\n")
        partial = partial[:_MAX_LINE_BYTES]
        _write(path, _kept(lines))
        if len(data) < _TRICKLE_BYTES:
            hang_up.poll(_GATHER_MS)
    _write(path, _kept([partial]))


if __name__ == "__main__":
    main(sys.argv[1])
