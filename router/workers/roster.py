"""Which workers exist, and which may be given requests."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from router.workers.member import Member
from splitserve.config.deployment import Deployment
from splitserve.errors import Unavailable
from splitserve.runtime.child import Background
from splitserve.runtime.dynamo_adapter import Peers, Runtime
from splitserve.runtime.messages import Fingerprint, Release, StatusQuery, WorkerStatus

_TICK_S = 0.1
_COMPONENTS = ("prefill", "backend")

_log = logging.getLogger(__name__)


class Roster:
    """Discovery says who has joined. A heartbeat says, ten times sooner, who has stopped."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._members: dict[str, dict[int, Member]] = {name: {} for name in _COMPONENTS}
        self._endpoints: dict[tuple[str, str], Peers] = {}
        self._listeners: dict[Member, asyncio.Task[None]] = {}
        self._background = Background()
        self._fingerprint: Fingerprint | None = None
        self.refusals: deque[str] = deque(maxlen=16)

    def __iter__(self) -> Iterator[Member]:
        for members in self._members.values():
            yield from members.values()

    def prefill_workers(self) -> list[Member]:
        return self._usable("prefill")

    def decode_workers(self) -> list[Member]:
        return self._usable("backend")

    async def wait_for_decode_workers(self) -> list[Member]:
        vacancy_s = self._deployment.deadlines.vacancy_s
        deadline = time.monotonic() + vacancy_s
        while not (members := self.decode_workers()):
            if time.monotonic() > deadline:
                raise NoWorkers(f"there has been no decode worker for {vacancy_s:g} s")
            await asyncio.sleep(_TICK_S)
        return members

    def release(self, prefill: Member, release: Release) -> None:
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
            self._endpoints[path] = await runtime.peers(".".join((namespace, *path)))
        while True:
            for component in _COMPONENTS:
                self._review(component)
            slept_at = time.monotonic()
            await asyncio.sleep(_TICK_S)
            # While we were held up ourselves, nobody could be heard.
            late_s = max(time.monotonic() - slept_at - _TICK_S, 0)
            for member in self:
                member.heard_at = min(member.heard_at + late_s, time.monotonic())

    def _usable(self, component: str) -> list[Member]:
        now = time.monotonic()
        usable = [member for member in self._members[component].values() if member.is_usable]
        return [member for member in usable if member.suspect_until < now] or usable

    def _review(self, component: str) -> None:
        members, peers = self._members[component], self._endpoints[component, "generate"]
        listed, deadlines = set(peers.ids()), self._deployment.deadlines
        has_heartbeat = self._deployment.has_own_workers
        for instance_id in listed - members.keys():
            member = members[instance_id] = Member(instance_id, peers)
            if has_heartbeat:
                self._listeners[member] = self._background.start(self._listen(component, member))
        for member in list(members.values()):
            is_listed = member.instance_id in listed
            if not has_heartbeat and is_listed:
                member.heard_at = time.monotonic()
            # Without a heartbeat, a worker that has left discovery may be draining or frozen.
            patience_s = deadlines.silence_s if has_heartbeat else deadlines.drain_s
            state = member.status.state if member.status else None
            is_lost = time.monotonic() - member.heard_at > patience_s or state == "stalled"
            if is_lost:
                member.abandon_calls()
            member.is_usable = is_listed and not is_lost and (state == "ready" or not has_heartbeat)
            if not is_listed and not member.is_busy:
                del members[member.instance_id]
                if has_heartbeat:
                    self._listeners.pop(member).cancel()

    async def _listen(self, component: str, member: Member) -> None:
        peers = self._endpoints[component, "status"]
        while True:
            call = peers.call(member.instance_id, msgspec.to_builtins(StatusQuery(repeat=True)))
            try:
                while True:
                    async with asyncio.timeout(self._deployment.deadlines.frozen_s):
                        beat = await call.next()
                    if beat is None:
                        break
                    status = msgspec.convert(beat, WorkerStatus)
                    if member.status is None and (refusal := self._refusal_of(status)):
                        return await self._refuse(peers, member, refusal)
                    member.status, member.heard_at = status, time.monotonic()
            except (Unavailable, TimeoutError):
                pass
            finally:
                call.stop()
            member.status, member.is_usable = None, False
            await asyncio.sleep(2 * _TICK_S)

    def _refusal_of(self, status: WorkerStatus) -> str | None:
        """The first worker to join sets what the others must match."""
        assert status.fingerprint
        if self._fingerprint is None or not any(member.status for member in self):
            self._fingerprint = status.fingerprint
        return status.fingerprint.difference(self._fingerprint)

    async def _refuse(self, peers: Peers, member: Member, refusal: str) -> None:
        self.refusals.append(f"worker {member.instance_id:x} was refused: {refusal}")
        _log.error("%s", self.refusals[-1])
        with contextlib.suppress(Unavailable):
            call_s = self._deployment.deadlines.call_s
            await peers.ask(member.instance_id, StatusQuery(refusal=refusal), dict, call_s)


class NoWorkers(Unavailable):
    """There is nobody left to try."""
