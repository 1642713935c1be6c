"""Which workers exist, and which may be given requests."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from router.workers.handle import WorkerHandle
from splitserve.config.deployment import Deployment
from splitserve.errors import Unavailable
from splitserve.runtime.child import BackgroundTasks
from splitserve.runtime.dynamo_adapter import EndpointClient, Runtime
from splitserve.runtime.dynamo_indexes import ModelCards
from splitserve.runtime.identity import Identity, difference, identity_in, identity_of
from splitserve.runtime.messages import (
    CacheChanges,
    Release,
    StatusQuery,
    WorkerStatus,
)
from splitserve.runtime.multiplex import multiplexed_client

_TICK_S = 0.1
_LAG_TICKS = 20  # over which lateness is averaged
_CARD_S = 2.0
_COMPONENTS = ("prefill", "backend")

_log = logging.getLogger(__name__)


class WorkerRegistry:
    """Discovery says who has joined. A heartbeat says, ten times sooner, who has stopped."""

    def __init__(self, deployment: Deployment, *, has_heartbeat: bool) -> None:
        self._has_heartbeat = has_heartbeat
        self._deployment = deployment
        self._workers: dict[str, dict[int, WorkerHandle]] = {name: {} for name in _COMPONENTS}
        self._endpoints: dict[tuple[str, str], EndpointClient] = {}
        self._listeners: dict[WorkerHandle, asyncio.Task[None]] = {}
        self._background = BackgroundTasks()
        self._identity: Identity = {}
        self._cards: list[ModelCards] = []
        self.refusals: deque[str] = deque(maxlen=16)

    def __iter__(self) -> Iterator[WorkerHandle]:
        for workers in self._workers.values():
            yield from workers.values()

    def named(self, name: str) -> WorkerHandle | None:
        instance_id = int(name, 16)
        return self._workers["backend"].get(instance_id) or self._workers["prefill"].get(
            instance_id
        )

    def only_prefills(self, worker: WorkerHandle) -> bool:
        return worker.instance_id in self._workers["prefill"]

    def prefill_workers(self) -> list[WorkerHandle]:
        return self._usable("prefill")

    def decode_workers(self) -> list[WorkerHandle]:
        return self._usable("backend")

    async def wait_for_prefill_workers(self) -> list[WorkerHandle]:
        return self.prefill_workers() or await self._wait_for("prefill", self.prefill_workers)

    async def wait_for_decode_workers(self) -> list[WorkerHandle]:
        return self.decode_workers() or await self._wait_for("decode", self.decode_workers)

    def release(self, prefill: WorkerHandle, release: Release) -> None:
        """Give a lease back, without waiting. If the message is lost, the lease expires."""

        async def ask() -> None:
            with contextlib.suppress(Unavailable):
                await self._endpoints["prefill", "release"].ask(
                    prefill.instance_id, release, dict, self._deployment.deadlines.call_s
                )

        self._background.start(ask())

    async def run(self, runtime: Runtime) -> None:
        namespace = self._deployment.network.worker_namespace
        paths = [(name, endpoint) for name in _COMPONENTS for endpoint in ("generate", "status")]
        for path in (*paths, ("prefill", "release")):
            is_ours = self._has_heartbeat and path[1] != "status"
            connect = multiplexed_client if is_ours else Runtime.client
            self._endpoints[path] = await connect(runtime, ".".join((namespace, *path)))
        self._identity = identity_of(self._deployment)
        if not self._has_heartbeat:
            endpoints = (runtime.endpoint(f"{namespace}.{name}.generate") for name in _COMPONENTS)
            self._cards = [ModelCards(endpoint) for endpoint in endpoints]
        lag_ms = 0.0
        while True:
            for component in _COMPONENTS:
                self._refresh(component)
            if self._cards:
                self._judge_cards()
            slept_at = time.monotonic()
            await asyncio.sleep(_TICK_S)
            # Time in which this process was stalled does not count as a worker's silence.
            late_s = max(time.monotonic() - slept_at - _TICK_S, 0)
            lag_ms += (late_s * 1000 - lag_ms) / _LAG_TICKS
            for worker in self:
                worker.host_lag_ms = lag_ms
                worker.cached.age(slept_at)
                worker.heard_at = min(worker.heard_at + late_s, time.monotonic())

    async def _wait_for(
        self, role: str, usable: Callable[[], list[WorkerHandle]]
    ) -> list[WorkerHandle]:
        vacancy_s = self._deployment.deadlines.vacancy_s
        deadline = time.monotonic() + vacancy_s
        while not (workers := usable()):
            if time.monotonic() > deadline:
                raise NoWorkers(f"there has been no {role} worker for {vacancy_s:g} s")
            await asyncio.sleep(_TICK_S)
        return workers

    def _usable(self, component: str) -> list[WorkerHandle]:
        now = time.monotonic()
        usable = [worker for worker in self._workers[component].values() if worker.is_usable]
        return [worker for worker in usable if worker.avoid_until < now] or usable

    def _refresh(self, component: str) -> None:
        workers, client = self._workers[component], self._endpoints[component, "generate"]
        listed, deadlines = set(client.ids()), self._deployment.deadlines
        has_heartbeat = self._has_heartbeat
        for instance_id in listed - workers.keys():
            worker = workers[instance_id] = WorkerHandle(instance_id, client)
            if has_heartbeat:
                self._listeners[worker] = self._background.start(self._listen(component, worker))
        for worker in list(workers.values()):
            is_listed = worker.instance_id in listed
            if not has_heartbeat and is_listed:
                worker.heard_at = time.monotonic()
            # Without a heartbeat, a worker that has left discovery may be draining or frozen.
            patience_s = deadlines.silence_s if has_heartbeat else deadlines.drain_s
            state = worker.status.state if worker.status else None
            is_lost = time.monotonic() - worker.heard_at > patience_s or state == "stalled"
            if is_lost:
                worker.abort_calls()
            is_ready = state == "ready" if has_heartbeat else _has_passed(worker)
            worker.is_usable = is_listed and is_ready and not is_lost
            if not is_listed and not worker.deadlines:
                del workers[worker.instance_id]
                if has_heartbeat:
                    self._listeners.pop(worker).cancel()

    async def _listen(self, component: str, worker: WorkerHandle) -> None:
        client = self._endpoints[component, "status"]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_heartbeat(client, worker))
            if any(group.engine.prefix_caching for group in self._deployment.groups):
                tasks.create_task(_follow_cache(client, worker))

    async def _follow_heartbeat(self, client: EndpointClient, worker: WorkerHandle) -> None:
        while True:
            call = client.call(worker.instance_id, msgspec.to_builtins(StatusQuery(repeat=True)))
            try:
                while True:
                    async with asyncio.timeout(self._deployment.deadlines.frozen_s):
                        beat = await call.next()
                    if beat is None:
                        break
                    status = msgspec.convert(beat, WorkerStatus)
                    if not worker.identity and (refusal := self._judge(worker, _identity(status))):
                        return await self._dismiss(client, worker, refusal)
                    worker.status, worker.heard_at = status, time.monotonic()
            except (Unavailable, TimeoutError):
                pass
            finally:
                call.stop()
            worker.status, worker.identity, worker.is_usable = None, None, False
            await asyncio.sleep(2 * _TICK_S)

    def _judge_cards(self) -> None:
        """NVIDIA's workers cannot be told to leave, so one that was refused is judged again."""
        waiting = [worker for worker in self if worker.identity is None]
        if not waiting:
            return
        cards = {key: card for each in self._cards for key, card in each.by_instance().items()}
        found = {w: identity_in(cards[w.instance_id]) for w in waiting if w.instance_id in cards}
        # A router that has just started meets them all at once, and goes with the majority.
        identities = list(found.values())
        for worker in sorted(found, key=lambda worker: -identities.count(found[worker])):
            self._judge(worker, found[worker])

    def _judge(self, worker: WorkerHandle, identity: Identity) -> str | None:
        """Why it is refused. A router has no weights, so the first worker's set the standard."""
        standards = [(other.identity, "the other workers'") for other in self if other.identity]
        for expected, whose in (*standards, (self._identity, "the router's")):
            if refusal := difference(identity, expected, whose):
                if not worker.is_refused:
                    worker.is_refused = True
                    self.refusals.append(f"worker {worker.instance_id:x} was refused: {refusal}")
                    _log.error("%s", self.refusals[-1])
                return refusal
        worker.identity = identity
        return None

    async def _dismiss(self, client: EndpointClient, worker: WorkerHandle, refusal: str) -> None:
        with contextlib.suppress(Unavailable):
            call_s = self._deployment.deadlines.call_s
            await client.ask(worker.instance_id, StatusQuery(refusal=refusal), dict, call_s)


def _has_passed(worker: WorkerHandle) -> bool:
    """A card comes with its worker. One that does not is judged when it comes, if it ever does."""
    is_overdue = time.monotonic() - worker.joined_at > _CARD_S
    return worker.identity is not None or (is_overdue and not worker.is_refused)


def _identity(status: WorkerStatus) -> Identity:
    assert status.fingerprint
    return status.fingerprint.as_identity() | (status.identity or {})


async def _follow_cache(client: EndpointClient, worker: WorkerHandle) -> None:
    """Each call begins with all that the worker has, so a broken one loses nothing for good."""
    while True:
        call = client.call(worker.instance_id, msgspec.to_builtins(StatusQuery(follows_cache=True)))
        try:
            while (changes := await call.next()) is not None:
                worker.cached.apply(msgspec.convert(changes, CacheChanges))
        except Unavailable:
            pass
        finally:
            call.stop()
        worker.cached.forget_reports()
        await asyncio.sleep(2 * _TICK_S)


class NoWorkers(Unavailable):
    """A pool has stayed empty, so trying again would not help."""
