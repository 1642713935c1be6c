"""The Unix socket in the state folder, through which `status` and `resplit` reach a supervisor."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec

from splitserve.errors import BadInput, RunFailed, SplitserveError
from splitserve.runtime.messages import DeploymentStatus

SOCKET = "control.sock"
_STATUS_TIMEOUT_S = 10.0

Obey = Callable[[str | None], Awaitable[DeploymentStatus]]


class _Command(msgspec.Struct, frozen=True):
    layout: str | None = None  # to change to, before the status is taken


class _Reply(msgspec.Struct, frozen=True):
    status: DeploymentStatus | None = None
    error: str = ""
    exit_code: int = 0


async def serve_control(state_dir: Path, obey: Obey) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            try:
                command = msgspec.json.decode(await reader.readline(), type=_Command)
                reply = _Reply(await obey(command.layout))
            except msgspec.MsgspecError as error:
                reply = _Reply(error=f"unreadable command: {error}", exit_code=BadInput.exit_code)
            except SplitserveError as error:
                reply = _Reply(error=str(error), exit_code=error.exit_code)
            writer.write(msgspec.json.encode(reply))
            await writer.drain()

    (state_dir / SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with _address(state_dir) as address:
        listener.bind(address)
        os.chmod(address, 0o600)
    return await asyncio.start_unix_server(answer, sock=listener)


def ask_supervisor(state_dir: Path, layout: str | None = None) -> DeploymentStatus:
    """The status, after a change to `layout` if one is given. That may take many minutes."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_STATUS_TIMEOUT_S if layout is None else None)
        try:
            with _address(state_dir) as address:
                connection.connect(address)
            connection.sendall(msgspec.json.encode(_Command(layout)) + b"\n")
            with connection.makefile("rb") as stream:
                reply = msgspec.json.decode(stream.read(), type=_Reply)
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError) as error:
            raise RunFailed(
                f"no deployment is running in {state_dir}: start one with `splitserve serve`, "
                "or give its --state-dir"
            ) from error
        except (TimeoutError, ConnectionError, msgspec.MsgspecError) as error:
            raise RunFailed(f"the supervisor in {state_dir} did not answer") from error
    if reply.status is None:
        raise (BadInput if reply.exit_code == BadInput.exit_code else RunFailed)(reply.error)
    return reply.status


@contextlib.contextmanager
def _address(state_dir: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so it is given through the folder's descriptor."""
    folder = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)
