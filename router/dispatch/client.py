"""A router's requests in the one queue, whichever router holds that."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from router.dispatch import messages
from router.dispatch.driver import Driver, Session
from router.dispatch.messages import Decision, Prompt


class Queue(Protocol):
    """A `Session` of this router's own driver, or a link to another's."""

    def tell(self, event: messages.Event) -> None: ...

    def generated(self, number: int, num_tokens: int) -> None: ...

    def close(self) -> None: ...


class Place:
    """One attempt at a request. It keeps what another router's driver would need to be told."""

    def __init__(self, client: "QueueClient", arrival: messages.Arrived) -> None:
        self._client, self._arrival, self._number = client, arrival, arrival.number
        self._asked: messages.Event | None = None
        self._decision: asyncio.Future[Decision] = asyncio.Future()
        self._has_left_queue = False
        self._decode_worker: str | None = None
        self._num_generated = 0
        self.answer_tokens = 0  # set once its answer has ended

    async def prompt_worker(self) -> Decision:
        return await self._ask(self._arrival)

    async def decode_worker(self) -> Decision:
        self._decode_worker, self._num_generated = None, 0
        return await self._ask(messages.HandingOff(self._number))

    def prefilled(self) -> None:
        self._client.queue.tell(messages.Prefilled(self._number))

    def decoding_on(self, worker: str) -> None:
        self._decode_worker = worker

    def generated(self, num_tokens: int) -> None:
        self._num_generated += num_tokens
        self._client.queue.generated(self._number, num_tokens)

    def failed(self, worker: str) -> None:
        self._client.queue.tell(messages.Failed(self._number, worker))

    def take(self, decision: Decision) -> None:
        self._has_left_queue |= decision.worker is not None
        self._asked = None
        if not self._decision.done():
            self._decision.set_result(decision)

    def repeat(self, queue: Queue) -> None:
        """Tell a new queue where this request stands."""
        if self._has_left_queue:
            queue.tell(messages.Restored(self._number, self._arrival.prompt, self._decode_worker))
            queue.generated(self._number, self._num_generated)
        if self._asked:
            queue.tell(self._asked)

    async def _ask(self, event: messages.Event) -> Decision:
        self._asked, self._decision = event, asyncio.Future()
        self._client.queue.tell(event)
        return await self._decision


class QueueClient:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._places: dict[int, Place] = {}
        self._numbers = itertools.count()
        self.queue: Queue = Session(driver, self.take)

    @property
    def is_own(self) -> bool:
        """Whether this router is the one that dispatches."""
        return isinstance(self.queue, Session)

    @contextmanager
    def place(self, prompt: Prompt, *, is_admitted: bool, is_local: bool) -> Iterator[Place]:
        number = next(self._numbers)
        place = Place(self, messages.Arrived(number, prompt, is_admitted, is_local))
        self._places[number] = place
        try:
            yield place
        finally:
            del self._places[number]
            self.queue.tell(messages.Left(number, place.answer_tokens))

    def take(self, decision: Decision) -> None:
        if place := self._places.get(decision.number):
            place.take(decision)

    def move_to(self, queue: Queue | None) -> None:
        """None is this router's own."""
        self.queue.close()
        self.queue = queue or Session(self._driver, self.take)
        for place in list(self._places.values()):
            place.repeat(self.queue)
