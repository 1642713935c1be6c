"""The live loop: read the counters at every tick, and carry out the policy's decision."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Protocol

from harness.autoscale.capacity import Capacity
from harness.autoscale.policy import Autoscaler, Reading, Totals
from harness.autoscale.settings import Counts
from splitserve.errors import RunFailed, SplitserveError
from splitserve.runtime.messages import RouterStatus

_OVERLOADS = ("ttft", "tpot", "queue_full")


class Fleet(Protocol):
    """Either method may raise SplitserveError, and is then tried again at the next tick."""

    def read(self) -> tuple[Reading, Hashable]:
        """The reading, and who was counted in it. Only totals of the same processes compare."""

    def scale(self, counts: Counts) -> None:
        """Ask for so many workers, and do not wait for them."""


def reading_of(router: RouterStatus | None, asked: Counts) -> Reading:
    if router is None or not router.decode_workers:
        raise RunFailed("no router with a worker has answered")
    refused = sum(router.refusals.get(reason, 0) for reason in _OVERLOADS)
    totals = Totals(
        router.arrivals,
        router.arrived_prompt_tokens,
        refused,
        router.completed,
        router.answer_tokens,
        router.refusals.get("held_off", 0),
    )
    slowdown = max(router.prefill_slowdown or 1, router.decode_slowdown or 1)
    # For a moment, a router still uses a worker that has been told to go.
    ready = Counts(*map(min, (router.prefill_workers, router.decode_workers), asked))
    return Reading(totals, router.in_flight, router.waiting, slowdown, ready, asked)


def follow(
    capacity: Capacity, fleet: Fleet, say: Callable[[str], None], stop: threading.Event
) -> None:
    settings, policy = capacity.settings, Autoscaler(capacity)
    counted: Hashable = None
    trouble = ""
    while not stop.wait(settings.tick_s):
        try:
            reading, sources = fleet.read()
            if sources != counted:
                counted = sources
                policy.step(time.monotonic(), None)
            if decision := policy.step(time.monotonic(), reading):
                fleet.scale(decision.counts)
                before, after = map(settings.layout, (reading.asked, decision.counts))
                say(f"{before} to {after}: {decision.reason}")
            elif trouble:
                say("following the traffic again")
            trouble = ""
        except SplitserveError as error:
            policy.step(time.monotonic(), None)
            if str(error) != trouble and not stop.is_set():
                say(f"{error}; the workers stay as they are")
            trouble = str(error)
