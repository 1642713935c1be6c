"""The soak's faults. Each ends when the deployment is whole again."""

import asyncio
import contextlib
import math
import os
import random
import signal
import time
from typing import NamedTuple

from benchmarks.soak_server import LAYOUT, Server
from splitserve.runtime.messages import DeploymentStatus
from tests.serving.client import complete, prompt_of

OTHER_LAYOUTS = ("1P+3D", "3P+1D", "2P+2A")
_CROWD = 40


class Fault(NamedTuple):
    blow: str  # a paused process wakes, perhaps after it has been given up; a frozen one never does
    victim: str = "worker"


# No client may notice these.
HIDDEN = (
    Fault("kill"),
    Fault("pause", "router"),
    Fault("freeze"),
    Fault("pause", "supervisor"),
    Fault("resplit"),
    Fault("pause"),
    Fault("kill"),
    Fault("pause", "frontend"),
    Fault("hang up", "queue"),
)
# These may end the requests under way, but only with an error.
FATAL = (
    Fault("kill", "router"),
    Fault("kill", "frontend"),
    Fault("freeze", "router"),
    Fault("freeze", "frontend"),
    Fault("kill", "supervisor"),
)


class Disturber:
    def __init__(self, server: Server, rng: random.Random) -> None:
        self._server, self._rng = server, rng
        self._outage_ended = -math.inf
        self._survivors: list[str] = []
        self.latest: Fault | None = None

    @property
    def is_out(self) -> bool:
        return self._outage_ended == math.inf

    def take_survivors(self) -> list[str]:
        """The processes that outlived their supervisor."""
        survivors, self._survivors = self._survivors, []
        return survivors

    def excuses(self, sent_at: float) -> bool:
        """Whether a request that has just failed met a fatal fault."""
        return sent_at < self._outage_ended

    async def strike(self, fault: Fault) -> DeploymentStatus:
        before, self.latest = await self._server.whole(), fault
        if fault in FATAL:
            self._outage_ended = math.inf
        if fault.blow == "resplit":
            is_home = before.layout == LAYOUT
            await self._server.status(self._rng.choice(OTHER_LAYOUTS) if is_home else LAYOUT)
        elif fault.victim == "queue":
            await self._hang_up_in_queue()
        elif fault == Fault("kill", "supervisor"):
            self._survivors += await self._server.kill()
            self._server.start()  # as a service manager would
        else:
            await self._signal(fault.blow, self._rng.choice(pids_of(before, fault.victim)))
        after = await self._server.whole()
        if fault in FATAL:
            self._outage_ended = time.monotonic()
        return after

    async def _hang_up_in_queue(self) -> None:
        """Far more long requests than the pools hold, all cancelled while some are waiting."""
        url, model = self._server.url, str(self._server.model)
        prompts = [prompt_of(200, self._rng.randrange(1000)) for _ in range(_CROWD)]
        crowd = [asyncio.create_task(complete(url, model, prompt, 200)) for prompt in prompts]
        async with asyncio.timeout(60):
            while (await self._server.whole()).router.waiting < _CROWD // 2:
                await asyncio.sleep(0.01)
        for task in crowd:
            task.cancel()
        await asyncio.wait(crowd)

    async def _signal(self, blow: str, pid: int) -> None:
        os.kill(pid, signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
        if blow == "pause":
            await asyncio.sleep(self._rng.uniform(0.2, 2.2))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            return
        async with asyncio.timeout(60):
            while True:
                status = await self._server.status()
                if pid not in [each.pid for each in (*status.workers, *status.processes)]:
                    return
                await asyncio.sleep(0.1)


def pids_of(status: DeploymentStatus, victim: str) -> list[int]:
    if victim == "supervisor":
        return [status.pid]
    named = [each for each in status.processes if each.name.startswith(victim)]
    return [each.pid for each in (status.workers if victim == "worker" else named) if each.pid]
