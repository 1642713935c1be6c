"""One worker as the router sees it, and one call to it."""

import asyncio
import time
from dataclasses import dataclass, field
from types import TracebackType

from router.workers.load import Load
from splitserve.errors import Unavailable
from splitserve.runtime.dynamo_adapter import Body, EndpointClient
from splitserve.runtime.messages import WorkerStatus

# How long a worker that failed a request is passed over, if any other will do.
_AVOID_S = 1.0
_ABORTS = ("cancelled", "abort", "timeout")
_NOT_FINISHED = ("not_finished", "unknown")


@dataclass(eq=False, slots=True)
class WorkerHandle:
    instance_id: int
    client: EndpointClient
    own: Load = field(default_factory=Load)  # from this router's requests
    others: Load = field(default_factory=Load)  # from other routers'
    status: WorkerStatus | None = None  # its last heartbeat; NVIDIA's workers send none
    heard_at: float = field(default_factory=time.monotonic)
    is_usable: bool = False
    avoid_until: float = 0.0
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open call

    @property
    def load(self) -> Load:
        return self.own + self.others

    @property
    def slowdown(self) -> float:
        return (self.status and self.status.slowdown) or 1.0

    def call(self, request: Body, *, queued: int, held: int = 0) -> "WorkerCall":
        return WorkerCall(self, request, queued, held)

    def abort_calls(self) -> None:
        while self.deadlines:
            self.deadlines.pop().reschedule(0)


class WorkerCall:
    """A context in which one request counts toward a worker's load. Leaving it stops the request.

    Every way in which the worker can fail is raised as `Unavailable`.
    """

    def __init__(self, worker: WorkerHandle, request: Body, queued: int, held: int) -> None:
        self._worker = worker
        self._call = worker.client.call(worker.instance_id, request)
        self._deadline = asyncio.timeout(None)
        self._queued, self._held = queued, held

    async def __aenter__(self) -> "WorkerCall":
        self._worker.deadlines.add(await self._deadline.__aenter__())
        load = self._worker.own
        load.queued += self._queued
        load.held += self._held
        load.in_flight += 1
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        worker, load = self._worker, self._worker.own
        load.queued -= self._queued
        load.held -= self._held
        load.in_flight -= 1
        worker.deadlines.discard(self._deadline)
        self._call.stop()
        try:
            await self._deadline.__aexit__(kind, error, traceback)
        except TimeoutError:
            error = Unavailable("it has gone silent")
        if isinstance(error, Unavailable):
            worker.avoid_until = time.monotonic() + _AVOID_S
            raise Unavailable(f"worker {worker.instance_id:x} failed: {error}") from error

    async def next_chunk(self) -> tuple[Body, str | None]:
        """A chunk, and why it is the last if it is."""
        chunk = await self._call.next()
        if chunk is None:
            raise Unavailable("its stream ended early")
        reason = chunk.get("finish_reason")
        if reason is None or reason in _NOT_FINISHED:
            return chunk, None
        if isinstance(reason, dict):  # TensorRT-LLM's form
            raise Unavailable(f"its engine failed: {reason.get('error')}")
        if reason.startswith("error"):  # vLLM's: "error", or "error: why"
            raise Unavailable(f"its engine failed: {reason.removeprefix('error: ')}")
        if reason in _ABORTS:
            raise Unavailable(f"its engine ended the request ({reason})")
        return chunk, reason

    async def drain(self) -> None:
        while await self._call.next() is not None:
            pass

    def add_tokens(self, num_tokens: int) -> None:
        """The worker has generated these, so the prompt is no longer queued."""
        load = self._worker.own
        load.queued -= self._queued
        load.held += num_tokens
        self._queued = 0
        self._held += num_tokens
