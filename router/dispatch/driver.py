"""Drives the dispatcher of `splitserve/policy/` with real requests, workers and time."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from router.dispatch import messages
from router.dispatch.messages import Decision, Prompt
from router.handoff.contract import Handoff
from router.workers.handle import WorkerHandle
from router.workers.pool_speed import PoolSpeed
from router.workers.registry import WorkerRegistry
from splitserve.config.deployment import Deployment, PlannedLoad
from splitserve.engine.block_hashes import BlockHash, split_hashes
from splitserve.policy import bookkeeping, dispatcher
from splitserve.policy.books import (
    GENERATING,
    NONE,
    PREFILL,
    Books,
    TenantLoad,
    Ticket,
    WorkerLoad,
    count_workers,
    open_books,
)

_REASONS = {
    dispatcher.NO_WORKER: None,
    dispatcher.REFUSE_TTFT: "ttft",
    dispatcher.REFUSE_TPOT: "tpot",
    dispatcher.REFUSE_QUEUE_FULL: "queue_full",
}
# A measured slowdown this near 1 is noise, which would move the limit of a flat step curve far.
_SLOWDOWN_NOISE = 0.04


@dataclass(eq=False, slots=True)
class _Request:
    slot: int
    number: int
    session: "Session"
    hashes: list[BlockHash]
    indexed: dict[str, tuple[int, int]]
    num_generated: int = 0


class Session:
    """One router's requests. `answer` is given each decision on them."""

    def __init__(self, driver: "Driver", answer: Callable[[Decision], None]) -> None:
        self.answer = answer
        self._driver = driver
        self._requests: dict[int, _Request] = {}

    def tell(self, event: messages.Event) -> None:
        driver = self._driver
        if isinstance(event, messages.Arrived | messages.Restored):
            self._requests[event.number] = request = driver.open(self, event.number, event.prompt)
            driver.enter(request, event)
        elif isinstance(event, messages.Failed):
            driver.avoid(event.worker)
        elif (known := self._requests.get(event.number)) is None:
            pass  # it was refused meanwhile
        elif isinstance(event, messages.Generated):
            driver.generated(known, event.num_tokens)
        elif isinstance(event, messages.Prefilled):
            driver.prefilled(known)
        elif isinstance(event, messages.HandingOff):
            driver.hand_off(known)
        else:
            driver.leave(self._requests.pop(event.number), event.answer_tokens)

    def generated(self, number: int, num_tokens: int) -> None:
        """As `tell`, for the one event that comes with every chunk."""
        self._driver.generated(self._requests[number], num_tokens)

    def forget(self, number: int) -> None:
        del self._requests[number]

    def close(self) -> None:
        while self._requests:
            self._driver.leave(self._requests.popitem()[1], 0)


class Driver:
    def __init__(self, deployment: Deployment, handoff: Handoff, registry: WorkerRegistry) -> None:
        self._handoff, self._registry = handoff, registry
        self._handles: list[WorkerHandle] = []  # one for each of the books' workers
        self._requests: dict[int, _Request] = {}  # by slot
        self._free_slots: list[int] = []
        self._tenants: dict[str, int] = {}
        self._timer: asyncio.Handle | None = None
        self._timer_ms = math.inf
        self.books: Books = open_books(deployment.groups, deployment.bounds)
        self.adopt(deployment)

    def adopt(self, deployment: Deployment) -> None:
        """A new layout's rules and costs, for the same workers and requests."""
        self._deployment, groups = deployment, (deployment.groups[0], deployment.groups[-1])
        first, last = (self._handoff.instances_per_worker(deployment.shape(g)) for g in groups)
        self.speeds = [
            PoolSpeed(group, group.pool.count * deployment.replicas, count) if group.costs else None
            for group, count in zip(groups, (first, last), strict=True)
        ]
        fresh = open_books(
            deployment.groups,
            deployment.bounds,
            concurrency=(groups[-1].admission or PlannedLoad()).concurrency * deployment.replicas,
            max_queued=deployment.max_queued / last,
            may_refuse=not deployment.benchmark,
            decode_can_prefill=self._handoff.decode_can_prefill,
            num_instances=(first, last),
        )
        self.books = self.books._replace(
            rules=fresh.rules, pools=fresh.pools, costs=fresh.costs, dense_ms=fresh.dense_ms
        )

    def open(self, session: Session, number: int, prompt: Prompt) -> _Request:
        tickets, tenants = self.books.tickets, self.books.tenants
        if (tenant := self._tenants.setdefault(prompt.tenant, len(tenants))) == len(tenants):
            tenants.append(TenantLoad())
        slot = self._free_slots.pop() if self._free_slots else len(tickets)
        tickets[slot : slot + 1] = [Ticket(prompt.num_tokens, tenant, prompt.priority)]
        request = _Request(slot, number, session, split_hashes(prompt.hashes), prompt.indexed)
        self._requests[slot] = request
        return request

    def enter(self, request: _Request, event: messages.Arrived | messages.Restored) -> None:
        self._follow_registry()
        self._look_up(request)
        if isinstance(event, messages.Restored):
            names = [handle.name for handle in self._handles]
            index = names.index(event.decode_worker) if event.decode_worker in names else NONE
            bookkeeping.restore(self.books, request.slot, index)
            return
        ticket = self.books.tickets[request.slot]
        ticket.is_admitted, ticket.is_local = event.is_admitted, event.is_local
        if (verdict := dispatcher.arrive(self.books, request.slot, _now_ms())) == dispatcher.WAIT:
            self._dispatch(looked_up=request)
        else:
            self._turn_away(request, verdict)

    def prefilled(self, request: _Request) -> None:
        bookkeeping.prefilled(self.books, request.slot, _now_ms())
        self._set_timer()

    def hand_off(self, request: _Request) -> None:
        bookkeeping.leave_decode(self.books, request.slot, request.num_generated)
        request.num_generated = 0
        self._follow_registry()
        if not self.books.pools[GENERATING].num_usable:
            return request.session.answer(Decision(request.number))
        self._look_up(request)
        return self._send(request, bookkeeping.hand_off(self.books, request.slot, _now_ms()))

    def generated(self, request: _Request, num_tokens: int) -> None:
        if (index := self.books.tickets[request.slot].decode_worker) != NONE:
            request.num_generated += num_tokens
            bookkeeping.generated(self.books, index, num_tokens)

    def leave(self, request: _Request, answer_tokens: int) -> None:
        bookkeeping.leave(self.books, request.slot, request.num_generated, answer_tokens, _now_ms())
        self._free(request)
        self._set_timer()

    def avoid(self, name: str) -> None:
        if worker := self._registry.named(name):
            worker.avoid()

    def _dispatch(self, looked_up: _Request | None = None) -> None:
        books, now_ms = self.books, _now_ms()
        while (slot := dispatcher.next_in_line(books, now_ms)) != NONE:
            if (request := self._requests[slot]) is not looked_up:
                self._look_up(request)
            looked_up, verdict = None, dispatcher.decide(books, slot, now_ms)
            if verdict >= 0:
                self._send(request, verdict)
            elif verdict != dispatcher.WAIT:
                self._turn_away(request, verdict)
            elif books.state[0].wake_ms > now_ms:
                break
        self._set_timer()

    def _set_timer(self) -> None:
        """Never at once, so that all the answers of one step are in the books first."""
        if (wake_ms := self.books.state[0].wake_ms) >= self._timer_ms:
            return
        if self._timer:
            self._timer.cancel()
        delay_s = max(wake_ms - _now_ms(), 0) / 1000
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer)
        self._timer_ms = wake_ms

    def _on_timer(self) -> None:
        self._timer, self._timer_ms = None, math.inf
        self._follow_registry()
        self._dispatch()

    def _send(self, request: _Request, index: int) -> None:
        handle = self._handles[index]
        handle.cached.note_sent(request.hashes)
        cached, on_host = handle.load.cached, handle.load.on_host
        request.session.answer(Decision(request.number, handle.name, cached, num_on_host=on_host))

    def _turn_away(self, request: _Request, verdict: int) -> None:
        self._free(request)
        request.session.forget(request.number)
        request.session.answer(Decision(request.number, refusal=_REASONS[verdict]))

    def _free(self, request: _Request) -> None:
        del self._requests[request.slot]
        self._free_slots.append(request.slot)

    def _look_up(self, request: _Request) -> None:
        size = self._deployment.groups[-1].engine.block_size
        for handle in self._handles:
            on_host, on_device = request.indexed.get(handle.name, (0, 0))
            on_device = max(on_device, handle.cached.match(request.hashes))
            on_host = max(on_host, handle.cached.match_on_host(request.hashes))
            bookkeeping.note_cached(self.books, handle.load, size * on_device, size * on_host)

    def _follow_registry(self) -> None:
        """While every prefill worker is failing, decode workers compute the prompts."""
        books, registry, deployment = self.books, self._registry, self._deployment
        prefills = registry.prefill_workers() if deployment.layout.prefill else []
        if self._handoff.decode_can_prefill and not deployment.benchmark:
            prefills = [worker for worker in prefills if not worker.has_just_failed]
        for load in books.workers:
            load.is_usable = 0
        for pool, workers in ((PREFILL, prefills), (GENERATING, registry.decode_workers())):
            for worker in workers:
                if not worker.is_in_books:
                    self._add(worker, pool)
                worker.load.is_usable = 1
            if speed := self.speeds[pool]:
                is_noise = abs(speed.slowdown - 1) <= _SLOWDOWN_NOISE
                books.pools[pool].slowdown = 1.0 if is_noise else speed.slowdown
        count_workers(books)

    def _add(self, worker: WorkerHandle, pool: int) -> None:
        """In the place of one that has gone, if there is one."""
        gone = (
            index
            for index, other in enumerate(self._handles)
            if self._registry.named(other.name) is not other
            and not (other.load.in_flight or other.load.num_prompts)
        )
        index = next(gone, len(self._handles))
        worker.load, worker.is_in_books = WorkerLoad(pool), True
        self._handles[index : index + 1] = [worker]
        self.books.workers[index : index + 1] = [worker.load]


def _now_ms() -> float:
    return 1000 * time.monotonic()
