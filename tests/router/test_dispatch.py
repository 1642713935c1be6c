"""The very dispatcher that the router runs, in made-up time, through hang-ups and failures."""

import heapq
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from router.dispatch import driver, messages
from router.dispatch.driver import Session
from router.state import RouterState
from router.workers import handle, registry
from router.workers.handle import WorkerHandle
from splitserve.engine.block_hashes import block_hashes
from tests.splitserve.policy.fleet import CAP_MS, assert_empty, priced


class Clock:
    """What the driver needs of an event loop."""

    def __init__(self):
        self.now_s, self._timers, self._order = 1000.0, [], itertools.count()

    def monotonic(self):
        return self.now_s

    def call_later(self, delay_s, action, *arguments):
        timer = [self.now_s + max(delay_s, 1e-6), next(self._order), action, arguments]
        heapq.heappush(self._timers, timer)
        return SimpleNamespace(cancel=lambda: timer.__setitem__(2, lambda *_: None))

    def run(self):
        while self._timers:
            self.now_s, _, action, arguments = heapq.heappop(self._timers)
            action(*arguments)


class Router:
    """Takes its requests through the queue. Its workers' times are drawn, not the planned ones."""

    def __init__(self, state, clock, draw, seen):
        self.state, self.clock, self.draw, self.seen = state, clock, draw, seen
        self.session, self.numbers = Session(state.driver, self.hear), itertools.count()
        self.open, self.waiting_since = set(), {}

    def arrive(self):
        draw, number = self.draw, next(self.numbers)
        tokens = [draw.randrange(3)] * draw.choice([5, 300, 300, 2000, 30_000])
        hashes = b"".join(block_hashes(tokens[:2000], 32))
        prompt = messages.Prompt(len(tokens), draw.choice("aab"), draw.choice([0, 0, 1]), hashes)
        self.open.add(number)
        self.waiting_since[number] = self.clock.now_s
        if draw.random() < 0.2:
            self.later(draw.uniform(0, 6), messages.Left(number, 0))
        is_admitted, is_local = draw.random() < 0.05, draw.random() < 0.05
        self.session.tell(messages.Arrived(number, prompt, is_admitted, is_local))

    def hear(self, decision):
        number, draw = decision.number, self.draw
        assert number in self.open
        is_prompt = number in self.waiting_since
        if is_prompt:
            waited_ms = 1000 * (self.clock.now_s - self.waiting_since.pop(number))
            assert waited_ms <= CAP_MS + 0.01
            self.seen["at the cap"] += waited_ms >= CAP_MS - 0.01
        if decision.worker is None:
            self.seen["refused" if decision.refusal else "no worker"] += 1
            return self.later(0, messages.Left(number, 0))
        worker, took_s = self.state.workers.named(decision.worker), draw.expovariate(3)
        assert worker.is_usable
        self.seen["served"] += 1
        if draw.random() < 0.03:
            self.later(took_s, messages.Failed(number, worker.name))
            self.later(
                took_s, messages.Left(number, 0) if is_prompt else messages.HandingOff(number)
            )
            return None
        self.later(took_s, messages.Prefilled(number))
        if self.state.workers.only_prefills(worker):
            return self.later(took_s, messages.HandingOff(number))
        self.later(took_s + 1, messages.Generated(number, length := draw.randint(1, 500)))
        return self.later(took_s + draw.uniform(1, 8), messages.Left(number, length))

    def later(self, delay_s, event):
        self.clock.call_later(delay_s, self.tell, event)

    def tell(self, event):
        if event.number not in self.open:
            return
        if isinstance(event, messages.Left):
            self.open.remove(event.number)
            self.seen["hung up in the queue"] += bool(self.waiting_since.pop(event.number, None))
        self.session.tell(event)

    def die(self):
        self.open.clear()
        self.waiting_since.clear()
        self.session.close()


@pytest.mark.parametrize("layout", ["3A", "2P+2D", "1P+2A"])
def test_nobody_waits_past_the_cap_and_the_books_return_to_zero(monkeypatch, layout):
    seen = Counter()
    for seed in range(12):
        clock, draw, ids = Clock(), random.Random(seed), itertools.count(1)
        for module in (driver, handle, registry):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(driver, "asyncio", SimpleNamespace(get_running_loop=lambda c=clock: c))
        engine = {"max_batch_size": draw.choice([4, 64])}
        deployment = priced(layout, engine=engine, backend="embedded", benchmark=seed % 4 == 0)
        state = RouterState(replace(deployment, max_queued=draw.choice([8, 1024])))
        pools = state.workers._workers
        for group, name in zip(deployment.groups[::-1], ("backend", "prefill"), strict=False):
            for _ in range(group.pool.count):
                _join(pools[name], ids)
                if draw.random() < 0.6:
                    clock.call_later(at_s := draw.uniform(5, 15), _leave, pools[name])
                    clock.call_later(at_s + draw.uniform(0, 15), _join, pools[name], ids)
        routers = [Router(state, clock, draw, seen) for _ in range(3)]
        clock.call_later(draw.uniform(0, 30), routers[0].die)
        for _ in range(draw.choice([30, 400])):
            clock.call_later(draw.uniform(0, 30), draw.choice(routers).arrive)
        clock.run()
        assert not any(router.open for router in routers)
        assert_empty(state.driver.books)
    kinds = ("served", "refused", "at the cap", "hung up in the queue", "no worker")
    assert all(seen[kind] for kind in kinds), seen


def _join(workers, ids):
    instance_id = next(ids)
    workers[instance_id] = WorkerHandle(instance_id, None, is_usable=True)


def _leave(workers):
    workers.pop(next(iter(workers)))
