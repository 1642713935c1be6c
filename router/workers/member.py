"""One worker, as the router sees it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from router.workers.load import Load
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body, Call, Peers
from splitserve.runtime.messages import WorkerStatus

# How long a worker that failed a request is passed over, if any other will do.
_SUSPICION_S = 1.0


@dataclass(eq=False, slots=True)
class Member:
    instance_id: int
    peers: Peers
    own: Load = field(default_factory=Load)  # from this router's requests
    others: Load = field(default_factory=Load)  # from other routers'
    status: WorkerStatus | None = None  # its last heartbeat; NVIDIA's workers send none
    heard_at: float = field(default_factory=time.monotonic)
    is_usable: bool = False
    suspect_until: float = 0.0
    _calls: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def load(self) -> Load:
        return self.own + self.others

    @property
    def slowdown(self) -> float:
        return (self.status and self.status.slowdown) or 1.0

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    @asynccontextmanager
    async def call(self, body: Body) -> AsyncIterator[Call]:
        """A call that `abandon_calls` can break off, and that never outlives its block."""
        call = self.peers.call(self.instance_id, body)
        try:
            async with asyncio.timeout(None) as deadline:
                self._calls.add(deadline)
                try:
                    yield call
                finally:
                    self._calls.discard(deadline)
        except (TimeoutError, Unavailable) as error:
            self.suspect_until = time.monotonic() + _SUSPICION_S
            reason = str(error) or "it has gone silent"
            raise Unavailable(f"worker {self.instance_id:x} failed: {reason}") from error
        finally:
            call.stop()

    def abandon_calls(self) -> None:
        while self._calls:
            self._calls.pop().reschedule(0)
