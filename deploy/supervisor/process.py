"""One run of one child: start it, ask how it is, and end it with all its descendants."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deploy.supervisor.logs import Log, start_log_writer
from deploy.supervisor.reaper import MARK, kill_marked
from deploy.watchdog import POLL_S, ask_dynamo
from splitserve.errors import BadInput
from splitserve.runtime.child import CONTROL_FD, MAX_CONTROL_BYTES
from splitserve.runtime.messages import Poll, Report
from splitserve.runtime.ports import reserve_system_port


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: list[str]
    environment: dict[str, str]
    cores: tuple[int, ...] = ()  # none: any
    descriptors: tuple[int, ...] = ()
    # How long Dynamo's health route may fail. Our own processes have a control socket instead.
    hung_s: float | None = None

    @property
    def is_ours(self) -> bool:
        return self.hung_s is None


class Process:
    def __init__(self, launch: Launch, log_path: Path, mark: str) -> None:
        self._launch = launch
        self._mark = f"{mark}.{uuid.uuid4().hex}"
        self.log = Log(log_path)
        self.exited = asyncio.Event()
        self._answers: deque[asyncio.Future[Report]] = deque()
        self._resources = contextlib.ExitStack()

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def exit_code(self) -> int | None:
        return self._popen.returncode

    async def start(self) -> None:
        """`end` must follow, unless this raises BadInput."""
        launch, loop = self._launch, asyncio.get_running_loop()
        environment, descriptors = launch.environment | {MARK: self._mark}, launch.descriptors
        ours, theirs = socket.socketpair()
        self._resources.enter_context(ours)
        if launch.is_ours:
            environment[CONTROL_FD] = str(theirs.fileno())
            descriptors += (theirs.fileno(),)
        else:
            self._port = self._resources.enter_context(reserve_system_port()).getsockname()[1]
            environment["DYN_SYSTEM_PORT"] = str(self._port)
        self._log_writer = start_log_writer(self.log.path)
        output = self._log_writer.stdin
        assert output
        try:
            with theirs, output, _pinned(launch.cores):
                self._popen = subprocess.Popen(
                    launch.command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C reaches only us, and we drain in order
                )
        except OSError as error:
            self._resources.close()
            with self._log_writer:  # it ends with its input
                raise BadInput(f"cannot run {launch.command[0]}: {error.strerror}") from error
        self._tasks = [asyncio.create_task(self._await_exit())]
        self._resources.callback(self._log_writer.wait)
        self._resources.callback(self._log_writer.kill)
        echo, _ = await loop.connect_read_pipe(lambda: self.log, self._log_writer.stdout)
        self._resources.callback(echo.close)
        reader, self._writer = await asyncio.open_unix_connection(
            sock=ours, limit=MAX_CONTROL_BYTES
        )
        self._resources.callback(self._writer.transport.abort)
        self._tasks.append(asyncio.create_task(self._read_answers(reader)))

    async def ask(self, poll: Poll) -> Report | None:
        """None if it does not answer in time."""
        if not self._launch.is_ours:
            is_well = await asyncio.to_thread(ask_dynamo, self._port)
            return None if is_well is None else Report(ready=is_well)
        try:
            async with asyncio.timeout(POLL_S):
                answer: asyncio.Future[Report] = asyncio.Future()
                # A child that is still loading reads nothing, so polls must not pile up.
                if self._answers and poll.deployment is None:
                    answer = self._answers[-1]
                elif not self._writer.is_closing():
                    self._answers.append(answer)
                    self._writer.write(msgspec.json.encode(poll) + b"\n")
                return await asyncio.shield(answer)
        except OSError:
            return None

    def terminate(self) -> None:
        self._popen.terminate()

    async def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        kill_marked(self._mark)
        await self.exited.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.log.ended.wait(), 1)
        for task in self._tasks:
            task.cancel()
        self._resources.close()

    async def _await_exit(self) -> None:
        while self._popen.poll() is None:
            # The end of its output is the quick sign, unless a descendant holds the pipe open.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.log.ended.wait(), 0.5)
                await asyncio.sleep(0.01)
                if self._log_writer.poll():  # it was killed, and the child's next write would fail
                    self._popen.kill()
        self.exited.set()

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._answers.popleft().set_result(msgspec.json.decode(line, type=Report))


@contextlib.contextmanager
def _pinned(cores: tuple[int, ...]) -> Iterator[None]:
    """A child inherits this thread's affinity, so it is pinned before it can start a thread."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
