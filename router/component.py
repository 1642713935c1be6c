"""Our routing component. To Dynamo's frontend it looks like one aggregated worker."""

import asyncio
import contextlib
import logging
from statistics import fmean

import msgspec

from router.admission import Admission, PoolLoad
from router.answer import Answer
from router.journey import Journey
from router.metrics import RouterMetrics
from router.siblings import check_siblings
from router.tally import Tally
from router.traffic import Traffic
from router.workers.choice import Chooser
from router.workers.member import Member
from router.workers.roster import Roster
from router.workers.shared_load import SharedLoad
from splitserve.config.deployment import Deployment
from splitserve.errors import BadInput, Overloaded, RunFailed, Unavailable
from splitserve.runtime.child import LAST_ARRIVALS_S, Background, is_restart, stay_listed, together
from splitserve.runtime.dynamo_adapter import Body, Endpoint, Runtime, Send
from splitserve.runtime.messages import Poll, Report, RouterStatus
from splitserve.runtime.requests import fresh_seed, read_request

_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        self._roster = Roster(deployment)
        self._shared = SharedLoad(self._roster)
        self._tally = Tally()
        self._background = Background()
        self._endpoint: Endpoint | None = None  # set once the model is announced
        self._traffic = Traffic()
        self._is_open = self._draining = False
        self._adopt(deployment)

    async def run(self) -> None:
        network = self._deployment.network
        runtime = Runtime(network)
        metrics = runtime.serve(f"{network.router_namespace}.router.metrics", self._metrics)
        parts = [self._roster.run(runtime), self._serve(runtime, metrics), metrics.serving]
        if network.nats:
            parts.append(self._shared.run(network.nats, network.namespace))
        await together(*parts)

    async def drain(self) -> None:
        self._draining = True
        if self._endpoint:
            await self._endpoint.withdraw()
            await asyncio.sleep(LAST_ARRIVALS_S)
            while self._traffic.in_flight:
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.1)  # for the last chunks to leave

    def report(self, poll: Poll) -> Report:
        if poll.deployment:
            self._adopt(poll.deployment)
        ready = self._endpoint is not None and bool(self._roster.decode_workers())
        return Report(ready=ready, in_flight=self._traffic.in_flight, router=self._status())

    def _adopt(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._chooser = Chooser(deployment)
        self._admission = Admission(deployment, self._traffic)

    async def _serve(self, runtime: Runtime, metrics: Endpoint) -> None:
        routers = await metrics.peers()
        while not self._can_open():
            await asyncio.sleep(0.02)
        if not is_restart():  # asking our dead predecessor would only delay the recovery
            await check_siblings(routers, metrics.instance_id, self._deployment)
        self._is_open = True
        path = f"{self._deployment.network.router_namespace}.router.generate"
        endpoint = runtime.serve(path, self._generate)
        await endpoint.announce(self._deployment, None)
        self._endpoint = endpoint
        _log.info("routing for %s", self._deployment.layout)
        await together(endpoint.serving, stay_listed(endpoint, lambda: self._draining))

    def _can_open(self) -> bool:
        """At first the whole layout must be there. After a crash, any service beats none."""
        layout, num_decode = self._deployment.layout, len(self._roster.decode_workers())
        if is_restart():
            return num_decode > 0
        missing = layout.prefill and len(self._roster.prefill_workers()) < layout.prefill.count
        return num_decode >= layout.decode.count and not missing

    async def _generate(self, body: Body, send: Send) -> None:
        try:
            answer = self._admit(body, send)
        except (BadInput, Overloaded) as error:
            self._tally.refusals[error.reason if isinstance(error, Overloaded) else "invalid"] += 1
            raise
        journey = Journey(answer, self._deployment, self._roster, self._chooser, self._tally)
        self._traffic.enter(answer)
        try:
            if self._deployment.has_own_workers:
                await journey.run()
            else:
                await self._run_to_a_safe_point(journey, answer)
        except (Unavailable, RunFailed):
            self._tally.refusals["unavailable"] += 1
            raise
        finally:
            self._traffic.leave(answer)
            if answer.is_finished:
                self._tally.complete(answer)

    async def _run_to_a_safe_point(self, journey: Journey, answer: Answer) -> None:
        """NVIDIA's prefill worker frees KV only when it is fetched, so we see hand-offs through."""
        task = self._background.start(journey.run())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            answer.is_abandoned = True
            if not journey.owes_decode_call:
                task.cancel()
            with contextlib.suppress(BadInput, Unavailable, RunFailed):
                await asyncio.shield(task)
            raise

    def _admit(self, body: Body, send: Send) -> Answer:
        request = read_request(body)
        request.check_options(own_engine=self._deployment.has_own_workers)
        max_tokens = request.max_tokens(self._deployment.max_seq_len)
        prefills, decodes = self._roster.prefill_workers(), self._roster.decode_workers()
        self._admission.check(len(request.token_ids), max_tokens, _pool(prefills), _pool(decodes))
        options = request.sampling_options
        if self._deployment.has_own_workers and options.get("seed") is None:
            body["sampling_options"] = options | {"seed": fresh_seed()}  # one for every worker
        return Answer(body, max_tokens, send)

    async def _metrics(self, body: Body, send: Send) -> None:
        tally, checkpoint = self._tally, self._deployment.checkpoint
        metrics = RouterMetrics(self._status(), tally.ttft, tally.tpot, checkpoint, self._is_open)
        send(msgspec.to_builtins(metrics))

    def _status(self) -> RouterStatus:
        tally, loads = self._tally, [member.load for member in self._roster]
        return RouterStatus(
            in_flight=self._traffic.in_flight,
            queued_tokens=sum(load.queued for load in loads),
            held_tokens=sum(load.held for load in loads),
            num_routers=self._shared.num_routers,
            prefill_workers=len(self._roster.prefill_workers()),
            decode_workers=len(self._roster.decode_workers()),
            refused_workers=tuple(self._roster.refusals),
            completed=tally.completed,
            migrations=tally.migrations,
            local_prefills=tally.local_prefills,
            refusals=dict(tally.refusals),
            stages=tally.stages if self._deployment.has_own_workers else None,
        )


def _pool(members: list[Member]) -> PoolLoad:
    slowdown = fmean(member.slowdown for member in members) if members else 1.0
    return PoolLoad([member.load for member in members], slowdown)
