"""The dispatcher's books for a small fleet, with round step costs."""

from dataclasses import astuple

from msgspec.structs import replace

from splitserve.config.deployment import Bounds
from splitserve.policy import bookkeeping, dispatcher
from splitserve.policy.books import (
    GENERATING,
    NONE,
    PREFILL,
    TenantLoad,
    Ticket,
    WorkerLoad,
    count_workers,
    open_books,
)
from splitserve.policy.step_costs import StepCosts
from tests.deploy.deployments import deployment_of

# A step takes 20 ms, and 0.1 ms more for each token that it is fed.
COSTS = StepCosts(
    token_counts=(0, 4096),
    dense_ms=(20.0, 429.6),
    pair_ms=0.0,
    context_token_ms=1e-4,
    request_ms=0.0,
    transfer_base_ms=1.0,
    transfer_token_ms=0.0,
)
BOUNDS = Bounds(ttft_ms=2000, tpot_ms=100)
CAP_MS = dispatcher.CAP_BOUNDS * BOUNDS.ttft_ms


def priced(layout, costs=COSTS, engine=None, **changes):
    engine = {"max_num_tokens": 2048, "num_blocks": 100_000} | (engine or {})
    deployment = deployment_of(layout, engine=engine, **{"bounds": BOUNDS} | changes)
    return replace(deployment, groups=tuple(replace(g, costs=costs) for g in deployment.groups))


def assert_empty(books):
    state = books.state[0]
    assert (state.oldest, state.newest) == (NONE, NONE)
    assert (state.num_waiting, state.num_served) == (0, 0)
    assert (state.num_awaiting_decode, state.awaiting_tokens) == (0, 0)
    assert not any(any(astuple(tenant)) for tenant in books.tenants)
    for load in books.workers:
        assert (load.num_prompts, load.queued_tokens, load.work_ms, load.in_flight) == (0, 0, 0, 0)
        assert (load.prompt_tokens, load.common_tokens, load.generated_tokens) == (0, 0, 0)


class Fleet:
    """Workers are numbered from prefill to decode, and requests in the order of their arrival."""

    def __init__(self, layout, costs=COSTS, engine=None, bounds=BOUNDS, **rules):
        groups = priced(layout, costs, engine).groups
        self.books, self.now_ms, self.verdicts = open_books(groups, bounds, **rules), 0.0, {}
        for group in groups:
            pool = GENERATING if group is groups[-1] else PREFILL
            self.books.workers.extend(WorkerLoad(pool) for _ in range(group.pool.count))
        self.books.tenants.extend(TenantLoad() for _ in range(2))
        count_workers(self.books)
        self._cached = []

    def ticket(self, prompt, cached=(), **fields):
        self.books.tickets.append(Ticket(prompt, **fields))
        self._cached.append(cached)
        return self._look_up(len(self._cached) - 1)

    def give(self, worker, prompt):
        """A prompt that a worker has just been sent."""
        slot = self.ticket(prompt)
        bookkeeping.start_prompt(self.books, slot, worker, self.now_ms)
        return slot

    def hold(self, worker, num_requests, context=2000):
        """Requests that a worker is generating for."""
        slots = [self.ticket(context) for _ in range(num_requests)]
        for slot in slots:
            bookkeeping.restore(self.books, slot, worker)
        return slots

    def arrive(self, prompt, cached=(), **fields):
        slot = self.ticket(prompt, cached, **fields)
        if (verdict := dispatcher.arrive(self.books, slot, self.now_ms)) != dispatcher.WAIT:
            self.verdicts[slot] = verdict
        self.at(self.now_ms)
        return slot

    def send(self, prompt, cached=(), **fields):
        """The worker of a new request, a refusal, or None while it waits."""
        return self.verdicts.get(self.arrive(prompt, cached, **fields))

    def hand_off(self, prompt, cached):
        return bookkeeping.hand_off(self.books, self.ticket(prompt, cached), self.now_ms)

    def leave(self, slot):
        bookkeeping.leave(self.books, slot, 0, 0, self.now_ms)
        self.at(self.now_ms)

    def at(self, now_ms):
        """Move the clock, and make every decision that is due on the way."""
        books = self.books
        while books.state[0].wake_ms <= now_ms:
            self.now_ms = max(self.now_ms, books.state[0].wake_ms)
            if (slot := dispatcher.next_in_line(books, self.now_ms)) != NONE:
                verdict = dispatcher.decide(books, self._look_up(slot), self.now_ms)
                if verdict != dispatcher.WAIT:
                    self.verdicts[slot], books.state[0].wake_ms = verdict, self.now_ms
        self.now_ms = now_ms

    def _look_up(self, slot):
        for index, worker in enumerate(self.books.workers):
            worker.cached = self._cached[slot][index] if self._cached[slot] else 0
        return slot
