"""The frontend process: Dynamo's server on a private port, and the gate on the public one."""

import asyncio
import contextlib
import os
import random
import socket
from pathlib import Path
from typing import TypeVar

import msgspec

from router.http.gate import Gate
from router.http.inner_tls import InnerTls
from router.http.prompt_format import PromptFormat
from router.http.tenants import Tenants
from router.http.upstream import UpstreamPool
from router.metrics import RouterMetrics, render
from splitserve.config.deployment import Deployment
from splitserve.errors import Unavailable
from splitserve.parsers import parsers_of
from splitserve.runtime.api_key import endpoint_keys
from splitserve.runtime.child import LISTEN_FD, is_restart, run_together
from splitserve.runtime.dynamo_adapter import EndpointClient, Runtime, Unreachable
from splitserve.runtime.messages import Poll, Report, StatusQuery, WorkerStatus
from splitserve.runtime.ports import listen, reserve_port, send_without_delay

T = TypeVar("T")

_SCRAPE_S = 1.0
_LAST_WORDS_S = 1.0  # for the errors that end cut answers to leave


class Frontend:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        keys = endpoint_keys(deployment.network)
        self._listener = _listener(deployment)
        self._reserved = reserve_port()
        self._port: int = self._reserved.getsockname()[1]
        parsers = None if deployment.router == "dynamo" else parsers_of(deployment)
        prompts = PromptFormat(Path(deployment.checkpoint), parsers)
        self._tls = InnerTls() if keys else None
        self._upstreams = UpstreamPool(self._port, self._tls.client if self._tls else None)
        tenants = Tenants(keys, users_share=deployment.network.share_cache_between_users)
        self._gate = Gate(
            self._upstreams,
            deployment.model,
            prompts,
            deployment.max_seq_len,
            self._metrics,
            tenants,
        )
        self._server: asyncio.Server | None = None
        self._workers: list[EndpointClient] = []
        self._routers: list[EndpointClient] = []
        self._num_told = 0  # of the requests held off

    async def run(self) -> None:
        runtime = Runtime(self._deployment.network)
        http = runtime.serve_http(
            self._deployment, self._port, self._tls.path if self._tls else None
        )
        await run_together(http, self._open(runtime))

    async def drain(self) -> None:
        self._gate.is_open = False
        if self._server:
            self._server.close()
        try:
            await self._until_idle()
        finally:  # if the time is up, the remaining clients are told so
            self._upstreams.abort_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_idle(), _LAST_WORDS_S)

    async def _until_idle(self) -> None:
        while self._gate.is_busy:
            await asyncio.sleep(0.05)

    def report(self, poll: Poll) -> Report:
        gate = self._gate
        return Report(
            ready=gate.is_open, in_flight=gate.num_requests, held_off=gate.hold_off.num_refused
        )

    async def _open(self, runtime: Runtime) -> None:
        network = self._deployment.network
        self._routers = [await runtime.client(f"{network.router_namespace}.router.metrics")]
        for component in ("prefill", "backend"):
            path = f"{network.worker_namespace}.{component}.status"
            self._workers.append(await runtime.client(path))
        while await self._upstreams.get("/v1/models", _SCRAPE_S) is None:
            await asyncio.sleep(0.02)
        send_without_delay()
        if is_restart():  # clients that wait in the backlog are better served late than refused
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_listed(), self._deployment.deadlines.silence_s)
                self._gate.is_open = True
        self._server = await self._gate.listen(self._listener)
        if self._deployment.router == "dynamo" and not is_restart():
            await self._until_layout_is_whole(runtime)
        await self._until_listed()
        self._gate.is_open = self._server.is_serving()
        while True:
            await asyncio.sleep(_SCRAPE_S)
            await self._tell_held_off()

    async def _tell_held_off(self) -> None:
        """A router counts them, so that whichever frontend is scraped reports every frontend's."""
        count = self._gate.hold_off.num_refused - self._num_told
        if not (count and (ids := self._routers[0].ids())):
            return
        self._num_told += count
        query = StatusQuery(held_off=count)
        try:
            await self._routers[0].ask(random.choice(ids), query, RouterMetrics, _SCRAPE_S)
        except Unreachable:
            self._num_told -= count
        except Unavailable:
            pass  # a router that is only slow has counted them, and must not do so twice

    async def _until_layout_is_whole(self, runtime: Runtime) -> None:
        """Dynamo's own routing would open with the first worker of each role."""
        namespace = self._deployment.network.worker_namespace
        for pool in self._deployment.layout.pools:
            client = await runtime.client(f"{namespace}.{pool.role.component}.generate")
            while len(client.ids()) < pool.count:
                await asyncio.sleep(0.02)

    async def _until_listed(self) -> None:
        while True:
            listing = await self._upstreams.get("/v1/models", _SCRAPE_S)
            if listing and msgspec.json.decode(listing).get("data"):
                return
            await asyncio.sleep(0.05)

    async def _metrics(self) -> bytes:
        await self._tell_held_off()
        dynamo, workers, routers = await asyncio.gather(
            self._upstreams.get("/metrics", _SCRAPE_S),
            _ask_all(self._workers, WorkerStatus),
            _ask_all(self._routers, RouterMetrics),
        )
        return render(workers, routers) + (dynamo or b"")


async def _ask_all(endpoints: list[EndpointClient], kind: type[T]) -> dict[int, T]:
    """The answer of every instance that gives one in time."""
    answers = {}

    async def ask(client: EndpointClient, instance_id: int) -> None:
        with contextlib.suppress(Unavailable):
            answers[instance_id] = await client.ask(instance_id, StatusQuery(), kind, _SCRAPE_S)

    await asyncio.gather(*(ask(client, each) for client in endpoints for each in client.ids()))
    return answers


def _listener(deployment: Deployment) -> socket.socket:
    network = deployment.network
    if LISTEN_FD in os.environ:  # the supervisor's, which outlives a restart of this process
        return socket.socket(fileno=int(os.environ[LISTEN_FD]))
    return listen(network.host, network.port, is_shared=network.frontends > 1)
