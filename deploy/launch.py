"""Run a deployment for the length of a `with` block."""

import asyncio
import contextlib
import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Collection, Coroutine, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from deploy.backends import backend_of, shares_virtual_memory
from deploy.doctor.sharing import check_sharing
from deploy.processes import PARTS, fleet, part_of
from deploy.supervisor import reaper
from deploy.supervisor.child import ChildSettings
from deploy.supervisor.devices import Devices
from deploy.supervisor.state_folder import StateFolder
from deploy.supervisor.supervisor import Supervisor
from deploy.supervisor.worker_ports import open_addresses
from splitserve.config.deployment import Deployment
from splitserve.config.worker_shape import RACK_DEVICES
from splitserve.errors import BadInput
from splitserve.runtime.api_key import endpoint_keys
from splitserve.runtime.dynamo_settings import check_services, rdma_ports
from splitserve.runtime.messages import DeploymentStatus

T = TypeVar("T")


class Replan(Protocol):
    def __call__(
        self, running: Deployment, layout: str, /, *, tell: Callable[[str], None]
    ) -> Deployment: ...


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

    def open_ports(self) -> list[str]:
        """Where each worker listens beyond loopback, as the kernel has it."""
        return [
            f"{worker.name} listens on {', '.join(addresses)}"
            for worker in self.status().workers
            if worker.pid and (addresses := open_addresses(worker.pid))
        ]

    def check(self) -> None:
        """Raise if a process has failed and will not be restarted, as in a benchmark."""
        self._supervisor.check()

    def resplit(self, target: Deployment) -> None:
        _wait(self._loop, self._supervisor.resplit(target))

    def rescale(self, target: Deployment) -> None:
        _wait(self._loop, self._supervisor.rescale(target))

    def drain(self) -> None:
        """Stop, once the requests under way are done. Leaving the block does not wait for them."""
        _wait(self._loop, self._supervisor.stop(drain=True))


def check_machine(deployment: Deployment, parts: Collection[str] = PARTS) -> None:
    """Refuse what this machine cannot run, which is better known before a long download."""
    if "router" in parts:
        endpoint_keys(deployment.network)
    backend = backend_of(deployment)
    pools = [pool for pool in fleet(deployment).pools if part_of(pool) in parts]
    Devices(deployment, pools)
    on_gpus = pools and backend.device_kind(deployment.device) == "gpu"
    if on_gpus and deployment.layout.prefill and not deployment.benchmark:
        _check_kv_path(deployment, has_both_pools=len(pools) > 1)
    if not (pools and backend.image):
        return
    remedy = (
        f"name the Python that has {backend.title} with --worker-python, or run in {backend.image}"
    )
    if python := deployment.worker_python:
        if not shutil.which(os.path.expanduser(python)):
            raise BadInput(f"cannot run {python}: {remedy}")
    elif not importlib.util.find_spec(backend.module):
        raise BadInput(f"{sys.executable} has no {backend.module}: {remedy}")


def _check_kv_path(deployment: Deployment, *, has_both_pools: bool) -> None:
    """Refuse a split whose KV would take a path that no plan prices, which gives no error."""
    if not has_both_pools:
        if deployment.network.advertise and not (rdma_ports() or os.environ.get("UCX_NET_DEVICES")):
            raise BadInput(
                "this machine has no RDMA port, so the KV would cross over TCP, far slower than "
                "planned: use aggregated workers, or accept that by naming an interface in "
                "UCX_NET_DEVICES"
            )
    elif any(
        group.costs and shares_virtual_memory(deployment, group)
        for group in deployment.groups
        if deployment.device_of(group) not in RACK_DEVICES
    ):
        check = check_sharing()
        if check.state != "ok":
            raise BadInput(f"{check.detail}. {check.remedy}")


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
    with (
        StateFolder(state_dir) as state,
        _run_folder() as run_dir,
        _reaped(run_dir) as mark,
        _event_loop() as loop,
    ):
        settings = ChildSettings(
            log_dir=state.log_dir,
            mark=mark,
            deadlines=deployment.deadlines,
            restarts=not deployment.benchmark,
            progress=progress,
        )
        supervisor = Supervisor(deployment, run_dir, settings, parts)
        obey = functools.partial(_obey, supervisor, replan)
        control = asyncio.run_coroutine_threadsafe(state.answer_commands(obey), loop)
        try:
            _wait(loop, supervisor.start())
            yield Running(supervisor, loop)
        finally:
            control.cancel()
            _wait(loop, supervisor.stop(drain=False))


async def _obey(
    supervisor: Supervisor, replan: Replan | None, layout: str | None
) -> DeploymentStatus:
    notes: list[str] = []
    if layout is not None:
        if replan is None:
            raise BadInput(
                "this deployment is being measured or autoscaled, so it cannot be resplit"
            )
        target = await asyncio.to_thread(replan, supervisor.deployment, layout, tell=notes.append)
        await supervisor.resplit(target)
    return msgspec.structs.replace(await supervisor.status(), notes=tuple(notes))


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
def _run_folder() -> Iterator[Path]:
    """For discovery and the children's settings. Users may delete the state folder."""
    with tempfile.TemporaryDirectory(prefix="splitserve-run-", ignore_cleanup_errors=True) as name:
        folder = os.open(name, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # systemd's cleaner of old files then leaves it
            yield Path(name)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _reaped(run_dir: Path) -> Iterator[str]:
    mark = uuid.uuid4().hex
    command = [sys.executable, "-I", "-S", reaper.__file__, mark, str(run_dir)]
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
