"""The router process. To Dynamo's frontend it looks like one aggregated worker."""

import asyncio
import logging
import time

import msgspec

from router.choices import Choices
from router.dispatch.routers import Routers
from router.metrics import RouterMetrics
from router.other_routers import check_other_routers
from router.state import RouterState
from splitserve.config.deployment import Deployment
from splitserve.policy.books import GENERATING, PREFILL
from splitserve.policy.forecast import held_tokens
from splitserve.runtime.child import LAST_ARRIVALS_S, is_restart, run_together, watch_registration
from splitserve.runtime.dynamo_adapter import Body, Endpoint, Runtime, Send
from splitserve.runtime.messages import Poll, Report, RouterStatus, StatusQuery
from splitserve.traffic.window import Recent

_WARN_AGAIN_S = 60

_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        self._state = state = RouterState(deployment)
        self._routers = Routers(state.driver, state.queue, deployment.deadlines)
        self._endpoint: Endpoint | None = None  # set once the model is announced
        self._is_open = self._draining = False

    async def run(self) -> None:
        network = self._state.deployment.network
        runtime = Runtime(network)
        metrics = runtime.serve(f"{network.router_namespace}.router.metrics", self._metrics)
        parts = [self._state.workers.run(runtime), self._serve(runtime, metrics), metrics.serving]
        parts.append(self._log_slow_transfers())
        if not self._state.handoff.has_heartbeat:
            parts.append(self._state.prefixes.follow_kv_events(runtime))
        await run_together(*parts)

    async def drain(self) -> None:
        self._draining = True
        if self._endpoint:
            await self._endpoint.withdraw()
            await self._routers.withdraw()
            await asyncio.sleep(LAST_ARRIVALS_S)
            while self._state.in_flight:
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.1)  # for the last chunks to leave

    def report(self, poll: Poll) -> Report:
        if poll.deployment:
            self._state.adopt(poll.deployment)
        status = self._status()
        ready = self._endpoint is not None and status.decode_workers > 0
        recent = self._recent(status)
        return Report(ready=ready, in_flight=status.in_flight, router=status, recent=recent)

    async def _serve(self, runtime: Runtime, metrics: Endpoint) -> None:
        routers = await metrics.client()
        while not self._can_open():
            await asyncio.sleep(0.02)
        deployment = self._state.deployment
        if not is_restart():  # asking our dead predecessor would only delay the recovery
            await check_other_routers(routers, metrics.instance_id, deployment)
        self._is_open = True
        component = f"{deployment.network.router_namespace}.router"
        following = asyncio.ensure_future(self._routers.run(runtime, f"{component}.queue"))
        endpoint = runtime.serve(f"{component}.generate", Choices(self._state).serve)
        await endpoint.announce(deployment, None)
        self._endpoint = endpoint
        _log.info("routing for %s", deployment.layout)
        registered = watch_registration(endpoint, lambda: self._draining)
        await run_together(endpoint.serving, following, registered, self._count_workers())

    def _can_open(self) -> bool:
        """At first, one whole replica of the layout is needed. After a crash, any decode worker."""
        layout, workers = self._state.deployment.layout, self._state.workers
        num_decode = len(workers.decode_workers())
        if is_restart():
            return num_decode > 0
        missing = layout.prefill and len(workers.prefill_workers()) < layout.prefill.count
        return num_decode >= layout.decode.count and not missing

    async def _metrics(self, body: Body, send: Send) -> None:
        counters, checkpoint = self._state.counters, self._state.deployment.checkpoint
        if held_off := msgspec.convert(body, StatusQuery).held_off:
            counters.hold_off(held_off)
        status = self._status()
        metrics = RouterMetrics(
            status=status,
            ttft=counters.ttft,
            tpot=counters.tpot,
            checkpoint=checkpoint,
            is_open=self._is_open,
            prompt_tokens=counters.prompt_tokens,
            answer_tokens=counters.answer_tokens,
            outcomes=dict(counters.outcomes),
            recent=self._recent(status),
        )
        send(msgspec.to_builtins(metrics))

    def _recent(self, status: RouterStatus) -> Recent | None:
        if not self._is_open:
            return None
        return msgspec.structs.replace(
            self._state.counters.window.recent(time.time(), self._state.deployment),
            in_flight=status.in_flight,
            prefill_slowdown=status.prefill_slowdown,
            decode_slowdown=status.decode_slowdown,
        )

    async def _count_workers(self) -> None:
        """A worker that is back may still be why the window's requests were late."""
        state = self._state
        while True:
            deployment, workers = state.deployment, state.workers
            each = [
                state.handoff.instances_per_worker(deployment.shape(g)) for g in deployment.groups
            ]
            state.counters.note_workers(
                len(workers.prefill_workers()) // each[0], len(workers.decode_workers()) // each[-1]
            )
            await asyncio.sleep(1)

    def _status(self) -> RouterStatus:
        state, counters = self._state, self._state.counters
        warning = state.transfers.warning()
        books = state.driver.books
        return RouterStatus(
            in_flight=state.in_flight,
            waiting=books.state[0].num_waiting,
            queued_tokens=sum(load.queued_tokens for load in books.workers),
            held_tokens=sum(map(held_tokens, books.workers)),
            num_routers=self._routers.num_in_queue,
            prefill_workers=len(state.workers.prefill_workers()),
            decode_workers=len(state.workers.decode_workers()),
            refused_workers=tuple(state.workers.refusals),
            arrivals=sum(counters.prompt_tokens.counts),
            arrived_prompt_tokens=int(counters.prompt_tokens.total),
            completed=sum(counters.answer_tokens.counts),
            answer_tokens=int(counters.answer_tokens.total),
            migrations=counters.migrations,
            local_prefills=counters.local_prefills,
            refusals=dict(counters.refusals),
            stages=counters.stages if state.handoff.has_heartbeat else None,
            prefill_slowdown=self._slowdown(PREFILL) if state.has_prefill_pool else None,
            decode_slowdown=self._slowdown(GENERATING),
            warnings=(warning,) if warning else (),
        )

    async def _log_slow_transfers(self) -> None:
        while True:
            await asyncio.sleep(1)
            if warning := self._state.transfers.warning():
                _log.warning("%s", warning)
                await asyncio.sleep(_WARN_AGAIN_S)

    def _slowdown(self, pool: int) -> float | None:
        speed = self._state.speed(pool)
        return round(speed.slowdown, 3) if speed else None
