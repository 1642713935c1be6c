"""What prefill and decode workers share: an engine, a NIXL agent, a heartbeat and a drain."""

import asyncio
import logging
import os
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Awaitable, Iterable

import msgspec

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.engine.cache_feed import CacheFeed
from splitserve.engine.load import load_engine
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Sequence
from splitserve.errors import BadInput
from splitserve.runtime.cache_events import CacheFollower
from splitserve.runtime.child import LAST_ARRIVALS_S, run_together, watch_registration
from splitserve.runtime.dynamo_adapter import Body, Endpoint, Runtime, Send
from splitserve.runtime.generation import SequenceBuilder
from splitserve.runtime.identity import identity_of
from splitserve.runtime.kv_events import KvEvents
from splitserve.runtime.messages import Fingerprint, Poll, Report, StatusQuery, WorkerStatus
from splitserve.runtime.multiplex import MultiplexedEndpoint
from splitserve.runtime.requests import Request, read_request
from splitserve.runtime.transfer import KvAgent
from splitserve.runtime.usage import with_usage

_log = logging.getLogger(__name__)


def prompt_checksum(token_ids: Iterable[int] | bytes) -> int:
    return zlib.crc32(array("i", token_ids))


class Worker(ABC):
    def __init__(self, deployment: Deployment, group: WorkerGroup) -> None:
        self.deployment = deployment
        self.group = group
        self._sequences = SequenceBuilder(deployment, group)
        self.runner, stepper = load_engine(deployment, group)
        self.engine = Engine(stepper, group)
        self._cache_feed = CacheFeed(self.engine.scheduler)
        self.agent = KvAgent(self.runner.kv)
        self.fingerprint = Fingerprint(
            block_size=group.engine.block_size,
            kv_dtype=self.runner.kv.dtype,
            block_bytes=self.runner.kv.block_bytes,
            weights=deployment.weights,
            weights_digest=self.runner.weights_digest,
        )
        self._identity = identity_of(deployment)
        self.instance_id = 0
        self._endpoint: Endpoint | None = None  # set once the worker is announced
        self._in_flight = 0
        self._draining = False
        self._refusals: asyncio.Queue[str] = asyncio.Queue()

    @abstractmethod
    async def generate(self, request: Request, sequence: Sequence, send: Send) -> None: ...

    @abstractmethod
    async def start_handoffs(self, runtime: Runtime) -> list[Awaitable[object]]:
        """Set up this side of the hand-off, and return what must keep running."""

    @abstractmethod
    def with_handoff_counters(self, status: WorkerStatus) -> WorkerStatus: ...

    def path(self, component: str, endpoint: str) -> str:
        return f"{self.deployment.network.worker_namespace}.{component}.{endpoint}"

    async def run(self) -> None:
        runtime, role = Runtime(self.deployment.network), self.group.pool.role
        heartbeat = runtime.serve(self.path(role.component, "status"), self._heartbeat)
        self.instance_id = heartbeat.instance_id
        handoffs = await self.start_handoffs(runtime)
        path, block_size = self.path(role.component, "generate"), self.group.engine.block_size
        if self.deployment.router == "dynamo" and self.deployment.routes_by_cache:
            events = KvEvents(runtime.endpoint(path), block_size)
            await events.wait_for_publisher()
            self._cache_feed.listeners.append(events)
        endpoint = MultiplexedEndpoint(runtime, path, self._generate)
        await endpoint.announce(self.deployment, role)
        self._endpoint = endpoint
        _log.info("%s worker %x is ready", role, self.instance_id)
        await run_together(
            self.engine.run(),
            endpoint.serving,
            heartbeat.serving,
            watch_registration(endpoint, lambda: self._draining),
            self._leave_if_refused(endpoint),
            *handoffs,
        )

    async def drain(self) -> None:
        self._draining = True
        if self._endpoint:
            await self._endpoint.withdraw()
            await asyncio.sleep(LAST_ARRIVALS_S)
            # A lease or a transfer holds blocks after its request has ended.
            allocator = self.engine.allocator
            while self._in_flight or allocator.num_free < allocator.num_blocks:
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.1)  # for the last chunks to leave

    def report(self, poll: Poll) -> Report:
        status = self._status()
        return Report(ready=status.state == "ready", in_flight=self._in_flight, worker=status)

    async def _generate(self, body: Body, send: Send) -> None:
        request = read_request(body)
        if self.deployment.router == "dynamo":
            send = with_usage(request, send)
        self._in_flight += 1
        try:
            async with self._sequences.open(request, send) as (sequence, send_tokens):
                sequence.cache_salt = request.cache_salt
                await self.generate(request, sequence, send_tokens)
        finally:
            self._in_flight -= 1

    async def _heartbeat(self, body: Body, send: Send) -> None:
        query = msgspec.convert(body, StatusQuery)
        if query.follows_cache:
            await CacheFollower(self._cache_feed).run(send)
        send(msgspec.to_builtins(self._status()))
        if query.refusal:
            self._refusals.put_nowait(query.refusal)
        while query.repeat:
            await asyncio.sleep(self.deployment.deadlines.heartbeat_s)
            send(msgspec.to_builtins(self._status()))

    async def _leave_if_refused(self, endpoint: Endpoint) -> None:
        refusal = await self._refusals.get()
        await endpoint.withdraw()
        raise BadInput(f"the router refused this worker: {refusal}")

    def _status(self) -> WorkerStatus:
        engine = self.engine
        if engine.stepper.stalled_s() > self.deployment.deadlines.silence_s:
            state = "stalled"
        else:
            state = "draining" if self._draining else "ready" if self._endpoint else "starting"
        status = WorkerStatus(
            role=self.group.pool.role,
            pid=os.getpid(),
            state=state,
            instance_id=self.instance_id,
            in_flight=self._in_flight,
            queued=engine.scheduler.num_queued,
            blocks_total=engine.allocator.num_blocks,
            blocks_free=engine.allocator.num_free,
            blocks_cached=engine.allocator.num_cached,
            host_blocks_total=engine.allocator.num_host_blocks,
            host_blocks_cached=engine.allocator.num_on_host,
            preemptions=engine.scheduler.num_preemptions,
            prompt_tokens=engine.prompt_tokens,
            cached_tokens=engine.cached_tokens,
            host_cached_tokens=engine.host_cached_tokens,
            prefill_tokens=engine.prefill_tokens,
            generated_tokens=engine.generated_tokens,
            step_s=engine.step_s,
            fingerprint=self.fingerprint,
            identity=self._identity,
        )
        return self.with_handoff_counters(status)
