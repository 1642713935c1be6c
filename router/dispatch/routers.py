"""Several routers as one queue: the one with the lowest id dispatches for all.

The others send it their events and hear its decisions. If it dies, freezes or leaves, each moves to
the next and repeats where its requests stand, so none is lost. Meanwhile new requests wait.
"""

import asyncio
import logging
import time
import uuid

import msgspec

from router.dispatch import messages
from router.dispatch.client import QueueClient
from router.dispatch.driver import Driver, Session
from router.dispatch.messages import Decision, Exchange
from splitserve.config.deployment import Deadlines
from splitserve.errors import Unavailable
from splitserve.runtime.child import run_together
from splitserve.runtime.dynamo_adapter import Body, EndpointClient, Runtime, Send
from splitserve.runtime.multiplex import MultiplexedEndpoint, multiplexed_client

_TICK_S = 0.05  # also how old the count of another router's tokens may be

_log = logging.getLogger(__name__)


class _Link:
    """To the router that dispatches. One message is under way at a time, which keeps the order."""

    def __init__(self, routers: EndpointClient, leader: int, deadlines: Deadlines) -> None:
        self._routers, self._leader, self._deadlines = routers, leader, deadlines
        self._session = uuid.uuid4().hex
        self._unsent: list[messages.Event] = []
        self._generated: dict[int, int] = {}
        self._has_events = asyncio.Event()

    def tell(self, event: messages.Event) -> None:
        if num_tokens := self._generated.pop(event.number, 0):
            self._unsent.append(messages.Generated(event.number, num_tokens))
        self._unsent.append(event)
        self._has_events.set()

    def generated(self, number: int, num_tokens: int) -> None:
        self._generated[number] = self._generated.get(number, 0) + num_tokens

    def close(self) -> None:
        """The other router forgets our requests when our stream ends."""

    async def run(self, client: QueueClient) -> None:
        """Ends only by raising Unavailable or TimeoutError."""
        call = self._routers.call(self._leader, msgspec.to_builtins(Exchange(self._session)))
        sending: asyncio.Task[None] | None = None
        try:
            while not (sending and sending.done()):
                async with asyncio.timeout(self._deadlines.silence_s):
                    if (chunk := await call.next()) is None:
                        raise Unavailable("its stream ended")
                if decision := chunk.get("decision"):
                    client.take(msgspec.convert(decision, Decision))
                sending = sending or asyncio.create_task(self._send())
            sending.result()
        finally:
            call.stop()
            if sending:
                sending.cancel()

    async def _send(self) -> None:
        counted_at = time.monotonic()
        while True:
            timer = asyncio.get_running_loop().call_later(_TICK_S, self._has_events.set)
            await self._has_events.wait()
            timer.cancel()
            self._has_events.clear()
            events, self._unsent = self._unsent, []
            if time.monotonic() - counted_at >= _TICK_S:
                events += [messages.Generated(*each) for each in self._generated.items()]
                self._generated, counted_at = {}, time.monotonic()
            if events:
                exchange = Exchange(self._session, events)
                await self._routers.ask(self._leader, exchange, dict, self._deadlines.silence_s)


class Routers:
    def __init__(self, driver: Driver, client: QueueClient, deadlines: Deadlines) -> None:
        self._driver, self._client, self._deadlines = driver, client, deadlines
        self._sessions: dict[str, Session] = {}
        self._failed_until: dict[int, float] = {}
        self._endpoint: MultiplexedEndpoint | None = None

    @property
    def num_in_queue(self) -> int:
        """The routers that this one dispatches for, itself included."""
        return len(self._sessions) + self._client.is_own

    async def run(self, runtime: Runtime, path: str) -> None:
        self._endpoint = endpoint = MultiplexedEndpoint(runtime, path, self._serve)
        routers = await multiplexed_client(runtime, path)
        await run_together(endpoint.serving, self._follow(routers, endpoint.instance_id))

    async def withdraw(self) -> None:
        """The others then move on."""
        if self._endpoint:
            await self._endpoint.withdraw()

    async def _follow(self, routers: EndpointClient, own_id: int) -> None:
        def leader() -> int:
            now = time.monotonic()
            listed = (each for each in routers.ids() if self._failed_until.get(each, 0) < now)
            return min(listed, default=own_id)

        async def until_replaced(present: int) -> None:
            while leader() == present:
                await asyncio.sleep(_TICK_S)

        while True:
            if (present := leader()) == own_id:
                if not self._client.is_own:
                    self._client.move_to(None)
                await until_replaced(present)
                continue
            _log.info("router %x dispatches for this one", present)
            link = _Link(routers, present, self._deadlines)
            self._client.move_to(link)
            try:
                async with asyncio.TaskGroup() as tasks:
                    following = tasks.create_task(link.run(self._client))
                    await until_replaced(present)
                    following.cancel()
            except* (Unavailable, TimeoutError):
                # Discovery lists a dead router for a while. A live one is tried again.
                self._failed_until[present] = time.monotonic() + 2 * self._deadlines.frozen_s

    async def _serve(self, body: Body, send: Send) -> None:
        exchange = msgspec.convert(body, Exchange)
        if exchange.events:
            if (session := self._sessions.get(exchange.session)) is None:
                raise Unavailable("that router's stream has ended")
            for event in exchange.events:
                session.tell(event)
            return send({"told": True})
        session = Session(self._driver, lambda each: send({"decision": msgspec.to_builtins(each)}))
        self._sessions[exchange.session] = session
        try:
            while True:
                send({"alive": True})
                await asyncio.sleep(self._deadlines.heartbeat_s)
        finally:
            self._sessions.pop(exchange.session).close()
