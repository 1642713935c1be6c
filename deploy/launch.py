"""Run a deployment for the length of a `with` block."""

import asyncio
import contextlib
import fcntl
import shutil
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from deploy.processes import PARTS
from deploy.supervisor import reaper
from deploy.supervisor.child import ChildSettings
from deploy.supervisor.control import remove_socket, serve_control
from deploy.supervisor.supervisor import Supervisor
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import check_services
from splitserve.runtime.messages import DeploymentStatus

T = TypeVar("T")
Replan = Callable[[Deployment, str], Deployment]

_RUN_DIR = ".splitserve-run"


class Running:
    """The supervisor, for callers outside its thread."""

    def __init__(self, supervisor: Supervisor, loop: asyncio.AbstractEventLoop) -> None:
        self._supervisor = supervisor
        self._loop = loop

    @property
    def url(self) -> str:
        """Without `/v1`. Empty on a machine that runs only workers."""
        return self._supervisor.url or ""

    def status(self) -> DeploymentStatus:
        return _wait(self._loop, self._supervisor.status())

    def check(self) -> None:
        """Raise if a process has failed and will not be restarted, as in a benchmark."""
        self._supervisor.check()

    def resplit(self, target: Deployment) -> None:
        _wait(self._loop, self._supervisor.resplit(target))

    def drain(self) -> None:
        """Stop, once the requests under way are done. Leaving the block does not wait for them."""
        _wait(self._loop, self._supervisor.stop(drain=True))


@contextlib.contextmanager
def launched(
    deployment: Deployment,
    state_dir: Path,
    progress: Callable[[str], None] = lambda line: None,
    *,
    parts: Collection[str] = PARTS,
    replan: Replan | None = None,
) -> Iterator[Running]:
    """Enter once the whole layout serves. `replan` makes the deployment for a `resplit` command."""
    check_services(deployment.network)
    state_dir = state_dir.expanduser().absolute()
    with _own(state_dir) as run_dir, _reaped() as mark, _event_loop() as loop:
        settings = ChildSettings(
            log_dir=state_dir / "logs",
            mark=mark,
            deadlines=deployment.deadlines,
            restarts=not deployment.benchmark,
            progress=progress,
        )
        supervisor = Supervisor(deployment, run_dir, settings, parts)

        async def obey(layout: str | None) -> DeploymentStatus:
            if layout is not None:
                if replan is None:
                    raise BadInput("this deployment is being measured, so its layout is fixed")
                target = await asyncio.to_thread(replan, supervisor.deployment, layout)
                await supervisor.resplit(target)
            return await supervisor.status()

        control = _wait(loop, serve_control(state_dir, obey))
        try:
            _wait(loop, supervisor.start())
            yield Running(supervisor, loop)
        finally:
            loop.call_soon_threadsafe(control.close)
            _wait(loop, supervisor.stop(drain=False))


def _wait(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        while True:  # a signal that another thread received is handled only when this one wakes
            with contextlib.suppress(TimeoutError):
                return future.result(0.2)
            if future.done():
                return future.result()
    finally:
        future.cancel()


@contextlib.contextmanager
def _own(state_dir: Path) -> Iterator[Path]:
    """Lock the state folder, and yield an empty folder for the files of this run."""
    run_dir = state_dir / _RUN_DIR
    try:
        (state_dir / "logs").mkdir(parents=True, exist_ok=True)
        lock = (state_dir / ".lock").open("a")
    except OSError as error:
        raise BadInput(f"cannot use {state_dir} for a deployment: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInput(
                f"a deployment is already running in {state_dir}: stop it, or pass --state-dir"
            ) from error
        shutil.rmtree(run_dir, ignore_errors=True)
        run_dir.mkdir(mode=0o700)
        try:
            yield run_dir
        finally:
            remove_socket(state_dir)
            shutil.rmtree(run_dir, ignore_errors=True)


@contextlib.contextmanager
def _reaped() -> Iterator[str]:
    mark = uuid.uuid4().hex
    command = [sys.executable, "-I", "-S", reaper.__file__, mark]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ):
        yield mark


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop, done = asyncio.new_event_loop(), asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(done.wait())

    thread = threading.Thread(target=run, name="supervisor", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(done.set)
        thread.join()
