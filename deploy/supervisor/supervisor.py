"""A deployment's processes on this machine, from start to stop."""

import asyncio
import itertools
import socket
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from deploy.backends import backend_of
from deploy.processes import PARTS, fleet, part_of
from deploy.supervisor.child import Child, ChildSettings, WorkerChild
from deploy.supervisor.devices import Devices
from deploy.supervisor.launches import Launches, reachable
from deploy.supervisor.resplit import RunningWorker, moves
from deploy.supervisor.status import status_of
from deploy.supervisor.worker_ports import free_ports
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Pool
from splitserve.errors import BadInput, RunFailed, SplitserveError
from splitserve.runtime.child import BackgroundTasks
from splitserve.runtime.messages import DeploymentStatus, Poll
from splitserve.runtime.ports import listen

_PROGRESS_S = 15.0
# Beyond a child's own drain deadline, for it to exit in.
_EXIT_S = 5.0


class Supervisor:
    def __init__(
        self, deployment: Deployment, run_dir: Path, settings: ChildSettings, parts: Collection[str]
    ) -> None:
        self.deployment = deployment
        self.url: str | None = None
        self._settings = settings
        self._parts = parts
        self._launches = Launches(deployment, run_dir)
        self._pools = [pool for pool in fleet(deployment).pools if part_of(pool) in parts]
        self._devices = Devices(deployment, self._pools)
        self._workers: list[WorkerChild] = []
        self._frontends: list[Child] = []
        self._routers: list[Child] = []
        self._listener: socket.socket | None = None
        self._is_serving = False
        self._is_resplitting = False
        self._leaving: set[WorkerChild] = set()  # in a rescale
        self._background = BackgroundTasks()

    @property
    def _children(self) -> list[Child]:
        return [*self._workers, *self._front]

    @property
    def _front(self) -> list[Child]:
        return [*self._frontends, *self._routers]

    async def start(self) -> None:
        """Return once everything serves. `stop` must follow, whatever happens."""
        if "router" in self._parts:
            self._start_front()
        placement = iter(self._devices.first_placement)
        for pool in self._pools:
            group = self.deployment.group(pool.role)
            for _ in range(pool.count):
                self._start_worker(self.deployment, group, next(placement))
        await self._until_ready(self._children)
        self._is_serving = True

    async def stop(self, *, drain: bool) -> None:
        """The endpoint closes first; once its requests are done, nothing else has any."""
        self._is_serving = False
        drain_s = self.deployment.deadlines.drain_s + _EXIT_S if drain else 0
        if self._listener:
            self._listener.close()
        await asyncio.gather(*(child.stop(drain_s) for child in self._frontends))
        # On several machines, other routers and frontends may still be using the rest.
        is_shared = self.deployment.network.etcd is not None
        if is_shared:
            await asyncio.gather(*(child.stop(drain_s) for child in self._routers))
        await asyncio.gather(*(child.stop(drain_s if is_shared else 0) for child in self._children))

    def check(self) -> None:
        for child in self._children:
            if child.failure:
                raise child.failure

    async def status(self) -> DeploymentStatus:
        return await status_of(self.deployment, self.url, list(self._workers), self._front)

    async def resplit(self, target: Deployment) -> None:
        """If a new worker cannot start, the old layout is restored."""
        self._check_resplit(target)
        before, self._is_resplitting = self.deployment, True
        try:
            await self._become(target)
        except SplitserveError as error:
            if self._is_serving:
                await self._become(before)
            raise RunFailed(f"{error}; the layout is {before.layout} again") from error
        finally:
            self._is_resplitting = False

    async def rescale(self, target: Deployment) -> None:
        """To other numbers of the same workers. They start and drain together, after this returns.

        One that fails to start stays down, until its pool is asked to do without it.
        """
        if not self._is_serving:
            raise RunFailed("the deployment is stopping")
        await self._adopt(target)
        self._match_counts()

    def _match_counts(self) -> None:
        deployment = self.deployment
        for group in deployment.groups if self._is_serving else ():
            pool = group.pool
            staying = [c for c in self._workers if c.group.pool.role is pool.role]
            staying = [child for child in staying if child not in self._leaving]
            staying.sort(key=lambda child: child.state != "ready")
            for child in staying[pool.count :]:
                self._leaving.add(child)
                self._background.start(self._let_go(child))
            for _ in range(pool.count - len(staying)):
                taken = [child.devices for child in self._workers]
                if sum(map(len, taken)) + pool.devices_per_worker <= deployment.num_devices:
                    child = self._start_worker(deployment, group, self._devices.take(pool, taken))
                    self._background.start(self._tell_start(child))

    async def _let_go(self, child: WorkerChild) -> None:
        await self._remove_worker(child)
        self._leaving.remove(child)
        self._match_counts()  # another may have waited for its devices

    async def _tell_start(self, child: WorkerChild) -> None:
        began = time.monotonic()
        try:
            await self._until_ready([child])
            self._settings.progress(f"{child.name} started in {time.monotonic() - began:.0f} s")
        except SplitserveError as error:
            self._settings.progress(str(error))

    def _check_resplit(self, target: Deployment) -> None:
        layout = self.deployment.layout
        if not self._is_serving or self._is_resplitting:
            raise RunFailed("the deployment is starting, stopping or changing: try again later")
        if set(self._parts) != set(PARTS):
            raise BadInput(
                "this machine runs only part of the layout: start or stop workers by hand"
            )
        if fleet(self.deployment).decode.device and not fleet(target).decode.device:
            raise BadInput(f"{layout} names its kinds of GPU, so name those of {target.layout} too")
        Devices(target, fleet(target).pools)  # refuses a kind of GPU that this machine lacks
        if target.router == "dynamo" and bool(layout.prefill) != bool(target.layout.prefill):
            raise BadInput(
                f"Dynamo's stock router cannot go from {layout} to {target.layout} while serving"
            )

    async def _become(self, target: Deployment) -> None:
        if not target.layout.prefill:
            await self._adopt(target)  # no more hand-offs from now on
        old, layout = list(self._workers), fleet(target)
        running = [
            RunningWorker(
                child.group.pool.role,
                len(child.devices),
                child.can_stay_in(target),
                target.device_of(child.group) if layout.decode.device else None,
            )
            for child in old
        ]
        for move in moves(running, layout, len(self._devices.names())):
            if not self._is_serving:
                raise RunFailed("the deployment is stopping")
            if isinstance(move, int):
                await self._remove_worker(old[move])
            else:
                await self._add_worker(target, move)
        await self._adopt(target)
        await self._until_ready(self._front)

    async def _adopt(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._launches.adopt(deployment)
        await asyncio.gather(*(router.ask(Poll(deployment)) for router in self._routers))

    async def _add_worker(self, deployment: Deployment, pool: Pool) -> None:
        devices = self._devices.take(pool, (child.devices for child in self._workers))
        child = self._start_worker(deployment, deployment.group(pool.role), devices)
        self._settings.progress(f"starting {child.name}")
        try:
            await self._until_ready([child])
        except SplitserveError:
            await self._remove_worker(child)
            raise

    async def _remove_worker(self, child: WorkerChild) -> None:
        self._settings.progress(f"draining {child.name}")
        await child.stop(self.deployment.deadlines.drain_s + _EXIT_S)
        self._workers.remove(child)

    def _start_worker(
        self, deployment: Deployment, group: WorkerGroup, devices: tuple[str, ...]
    ) -> WorkerChild:
        names = (f"{group.pool.role}-{index}" for index in itertools.count())
        name = next(name for name in names if all(c.name != name for c in self._workers))
        num_ports = backend_of(deployment).num_ports(deployment, group)
        ports = free_ports(num_ports, [child.ports for child in self._workers])
        child = WorkerChild(
            name,
            self._launches.worker(name, deployment, group, devices, ports.start),
            self._settings,
            deployment=deployment,
            group=group,
            devices=devices,
            ports=ports,
        )
        self._workers.append(child)
        return child

    def _start_front(self) -> None:
        network = self.deployment.network
        listener = self._listener = listen(network.host, network.port)
        self._routers, self._frontends = (
            [Child(name, launch, self._settings) for name, launch in launches.items()]
            for launches in self._launches.front(self.deployment, listener)
        )
        host, port = reachable(network.host), listener.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def _until_ready(self, children: Sequence[Child]) -> None:
        began = told = time.monotonic()
        while waiting := [child for child in children if child.state != "ready"]:
            for child in waiting:
                if child.failure or child.is_stopping:
                    raise child.failure or RunFailed(f"{child.name} was stopped")
            if time.monotonic() - told > _PROGRESS_S:
                told = time.monotonic()
                self._settings.progress(self._describe_wait(waiting, told - began))
            await asyncio.sleep(0.02)

    def _describe_wait(self, waiting: Sequence[Child], waited_s: float) -> str:
        loading = [child for child in waiting if child in self._workers]
        if loading:
            wait = f"{len(loading)} of {len(self._workers)} workers loading"
        else:
            wait = f"waiting for the workers of {self.deployment.layout} to join"
        for child in (loading or self._routers)[:1]:  # a router's log says whom it has refused
            if child.process and child.process.log.tail:
                wait += f"; {child.name}: {child.process.log.tail[-1][:200]}"
        return f"{waited_s:.0f} s: {wait}"
