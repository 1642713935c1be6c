"""Serve given queries with given workers, on a virtual clock."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.plan.simulator import state
from harness.plan.simulator.events import run_events
from harness.plan.simulator.queries import Queries
from harness.plan.simulator.state import NONE, Cache, World
from harness.workload.prefixes import NO_ROW
from splitserve.config.deployment import Bounds, WorkerGroup
from splitserve.config.layout import Role
from splitserve.policy.books import Books, TenantLoad, Ticket, WorkerLoad, count_workers, open_books
from splitserve.policy.step_costs import StepCosts

Groups = tuple[WorkerGroup, ...]

# Of the prompts on their way to one worker, the router remembers several seconds' work.
_MOST_EXPECTED_BLOCKS = 2**14
_MOST_NODES = 2**24  # a few for each query, however large the caches


@dataclass(frozen=True)
class Outcome:
    # One for each query, from its scheduled arrival. A refused query's are infinite.
    ttft_ms: NDArray[np.float64]
    latency_ms: NDArray[np.float64]
    # Tokens of each prompt that were found in a cache. None where none could be.
    cached_lens: NDArray[np.int32] | None
    host_lens: NDArray[np.int32] | None  # those of them that were loaded from host memory
    workers: NDArray[np.void]  # each worker's totals, as in `state.WORKER`
    ranks: NDArray[np.void]
    last_sent_ms: float
    ended_ms: float
    num_late_ttft: int
    num_late_tpot: int
    has_overloaded: bool  # a deployment would have refused a query, as this did if it might
    # Of sessions: the turns that were sent after the run had settled, and when that was. The
    # workers' totals are from then on. Other turns' figures mean nothing.
    is_judged: NDArray[np.bool_]
    settled_ms: float

    def only(self, kept: NDArray[np.bool_]) -> "Outcome":
        return dataclasses.replace(
            self,
            ttft_ms=self.ttft_ms[kept],
            latency_ms=self.latency_ms[kept],
            cached_lens=None if self.cached_lens is None else self.cached_lens[kept],
            host_lens=None if self.host_lens is None else self.host_lens[kept],
            is_judged=self.is_judged[kept],
        )


def simulate(
    groups: Groups,
    bounds: Bounds,
    queries: Queries,
    max_in_flight: int | None = None,
    max_late: int | None = None,
    *,
    concurrency: int | None = None,
    has_queue: bool = True,
    may_refuse: bool = False,
    delivery_ms: float = 0.0,
) -> Outcome:
    """With `max_in_flight`, the client holds further queries back, as it does in Offline.

    With `concurrency`, so many clients start at once and each sends a query when its last has
    ended, whatever `queries` says of arrivals. Neither kind waits in the dispatcher's queue,
    and nor does any query without `has_queue`, as behind another router.
    An answer's end takes `delivery_ms` longer to reach the client than its first token did.

    Once more than `max_late` queries have missed one bound the run stops, and only its counts of
    late queries mean anything.
    """
    num_queries, arrivals_ms = len(queries.arrivals_ms), queries.arrivals_ms
    runs = _run_record(groups, bounds)
    runs["max_in_flight"] = max_in_flight or num_queries
    runs["max_late"] = num_queries if max_late is None else max_late
    runs["delivery_ms"] = delivery_ms
    runs["num_sent"] = concurrency or num_queries
    if concurrency:
        ingress_ms = _costs(groups[0]).ingress_ms(round(queries.prompt_lens.mean()))
        runs["is_closed_loop"], runs["mean_ingress_ms"] = True, ingress_ms
        arrivals_ms = np.where(np.arange(num_queries) < concurrency, ingress_ms, np.inf)
    is_warmup = np.zeros(0, np.bool_) if queries.is_warmup is None else queries.is_warmup
    turns = np.zeros(0, state.TURN)
    if queries.turns:
        assert not may_refuse, "nothing would follow a refused turn"
        turns, arrivals_ms = _linked_turns(runs, queries, _costs(groups[0])), arrivals_ms.copy()
        is_warmup = np.ones(num_queries, np.bool_)
    workers, ranks = _workers_and_ranks(groups)
    cache = _cache(workers, ranks, queries)
    ranks = cache.pools[: len(ranks)]
    runs["caches"] = caches = ranks["caches"].any()
    num_workers, num_ranks = len(workers), len(ranks)
    num_timers = 1 << (2 * num_ranks - 1).bit_length()
    is_unqueued = bool(concurrency or max_in_flight) or not has_queue
    books = open_books(
        groups, bounds, concurrency=np.inf if is_unqueued else 0, may_refuse=may_refuse
    )
    runs["holds_first_token"] = books.rules[0].holds_first_token
    # A recomputed request's last token takes one of the budget, and is priced with its drafts.
    most_fed = max(each.max_num_tokens + num_ranks * each.tokens_fed for each in books.pools)
    world = World(
        run=runs,
        arrivals_ms=arrivals_ms,
        prompt_lens=queries.prompt_lens,
        output_lens=queries.output_lens,
        ttft_ms=np.empty(num_queries),
        latency_ms=np.empty(num_queries),
        cached_lens=np.zeros(num_queries if caches else 0, np.int32),
        host_lens=np.zeros(num_queries if caches else 0, np.int32),
        is_warmup=is_warmup,
        turns=turns,
        paused=np.arange(len(turns)),
        # Only as many of these are touched as are ever in flight.
        requests=np.empty(num_queries, state.REQUEST),
        free_slots=np.empty(num_queries, np.int64),
        workers=workers,
        cached=np.zeros(2 * num_workers, np.int64),
        woken=np.zeros(num_workers, np.int64),
        ranks=ranks,
        queues=np.full((num_ranks, state.NUM_QUEUES), NONE, state.QUEUE),
        growers=np.zeros((num_ranks, ranks["block_size"].max()), np.int64),
        buckets=np.full((num_ranks, state.NUM_BUCKETS), NONE, np.int64),
        terms=_records(state.COST_TERMS, [_costs(group) for group in groups]),
        dense_ms=np.stack([_costs(group).dense_ms_at(np.arange(most_fed + 1)) for group in groups]),
        times=np.full(num_timers, np.inf),
        soonest=_tournament(num_timers),
        books=_as_records(books, workers, num_queries),
        cache=cache,
    )
    run_events(world)
    for total in ("queue_ms", "num_preemptions"):
        workers[total] = np.add.reduceat(ranks[total], workers["first_rank"])
    run = runs[0]
    return Outcome(
        ttft_ms=world.ttft_ms,
        latency_ms=world.latency_ms,
        cached_lens=world.cached_lens if caches else None,
        host_lens=world.host_lens if ranks["host_blocks"].any() else None,
        workers=workers,
        ranks=ranks,
        last_sent_ms=float(run["last_sent_ms"]),
        ended_ms=float(run["ended_ms"]),
        num_late_ttft=int(run["num_late_ttft"]),
        num_late_tpot=int(run["num_late_tpot"]),
        has_overloaded=bool(world.books.state[0]["has_overloaded"]),
        is_judged=~is_warmup,
        settled_ms=float(run["settled_ms"]),
    )


def _linked_turns(runs: NDArray[np.void], queries: Queries, costs: StepCosts) -> NDArray[np.void]:
    """Those that follow nothing are the first, and are due at once."""
    drawn = queries.turns
    assert drawn
    turns = np.zeros(len(drawn), state.TURN)
    turns["is_last"] = drawn.is_last
    turns["wait_ms"] = 1000 * drawn.pauses_s + costs.ingress_base_ms
    turns["wait_ms"] += queries.prompt_lens * costs.ingress_token_ms
    turns["first_follower"] = turns["next_follower"] = NONE
    num_first = int((drawn.follows == NO_ROW).sum())
    order = np.argsort(drawn.follows, kind="stable")[num_first:]
    is_first = np.diff(drawn.follows[order], prepend=NO_ROW) > 0
    turns["first_follower"][drawn.follows[order[is_first]]] = order[is_first]
    turns["next_follower"][order[:-1]] = np.where(is_first[1:], NONE, order[1:])
    runs["is_closed_loop"], runs["num_paused"] = True, num_first
    runs["last_primer"], runs["settle_ms"] = drawn.num_primers - 1, 1000 * drawn.settle_s
    runs["settled_ms"] = np.inf
    return turns


def _costs(group: WorkerGroup) -> StepCosts:
    assert group.costs is not None
    return group.costs


def _records(dtype: np.dtype[np.void], sources: list[Any]) -> NDArray[np.void]:
    """Copy the attributes that `dtype` names."""
    names = dtype.names or ()
    return np.array([tuple(getattr(source, name) for name in names) for source in sources], dtype)


def _as_records(books: Books, workers: NDArray[np.void], num_tickets: int) -> Books:
    """The dispatcher's objects as arrays, for compiled code."""

    def dtype_of(kind: Any) -> np.dtype[np.void]:
        return np.dtype([(field.name, field.type) for field in dataclasses.fields(kind)])

    def records(objects: list[Any]) -> NDArray[np.void]:
        return _records(dtype_of(objects[0]), objects)

    books.workers.extend(WorkerLoad(pool=1 - each) for each in workers["only_prefills"].tolist())
    count_workers(books)
    return Books(
        state=records(books.state),
        rules=records(books.rules),
        pools=records(books.pools),
        costs=_records(state.COST_TERMS, books.costs),
        dense_ms=np.stack(books.dense_ms),
        workers=records(books.workers),
        tickets=np.zeros(num_tickets, dtype_of(Ticket)),
        tenants=records([TenantLoad()]),
    )


def _run_record(groups: Groups, bounds: Bounds) -> NDArray[np.void]:
    runs, last = np.zeros(1, state.RUN), groups[-1]
    runs["num_prefill"] = groups[0].pool.count if len(groups) > 1 else 0
    runs["overlaps_steps"] = last.engine.scheduling.overlaps_steps
    runs["resamples_first_token"] = last.engine.scheduling.resamples_first_token
    runs["ttft_bound_ms"], runs["tpot_bound_ms"] = bounds.ttft_ms, bounds.tpot_ms
    return runs


def _workers_and_ranks(groups: Groups) -> tuple[NDArray[np.void], NDArray[np.void]]:
    pools = np.repeat(np.arange(len(groups)), [group.pool.count for group in groups])
    sizes = np.array([group.pool.attention_dp for group in groups])[pools]
    workers, ranks = np.zeros(len(pools), state.WORKER), np.zeros(sizes.sum(), state.RANK)
    workers["pool"] = pools
    workers["end_rank"] = np.cumsum(sizes)
    workers["first_rank"] = workers["end_rank"] - sizes
    workers["only_prefills"] = np.array([g.pool.role is Role.PREFILL for g in groups])[pools]
    workers["tokens_per_step"] = np.array([g.engine.tokens_per_step for g in groups])[pools]
    ranks["worker"] = np.repeat(np.arange(len(pools)), sizes)
    ranks["newest"] = ranks["unfinished"] = NONE
    first = 0
    for group in groups:
        engine, count = group.rank_engine, group.pool.count * group.pool.attention_dp
        pool, first = ranks[first : first + count], first + count
        pool["max_batch_size"] = engine.max_batch_size
        pool["max_num_tokens"] = engine.max_num_tokens
        pool["tokens_fed"] = 1 + engine.num_drafts
        pool["prefill_first"] = engine.scheduling.prefill_first
        pool["block_size"] = engine.block_size
        pool["free_blocks"] = engine.num_blocks
        pool["caches"] = engine.prefix_caching
        pool["state_blocks"] = engine.state_blocks
        pool["hit_blocks"] = max(engine.state_interval // engine.block_size, 1)
        pool["host_blocks"] = engine.host_blocks
    return workers, ranks


def _cache(workers: NDArray[np.void], ranks: NDArray[np.void], queries: Queries) -> Cache:
    """Empty, with a copy of the ranks. Queries that share nothing are served as if it were off."""
    segments = np.zeros(0, state.SEGMENT) if queries.segments is None else queries.segments
    pools = np.concatenate([ranks, ranks[workers["first_rank"]], ranks], dtype=state.RANK)
    first_host = len(ranks) + len(workers)
    pools["caches"] *= len(segments) > 0
    pools["host_blocks"] *= pools["caches"]
    pools["host"][: len(ranks)] = first_host + np.arange(len(ranks))
    pools["free_blocks"][len(ranks) : first_host] = _MOST_EXPECTED_BLOCKS
    pools["free_blocks"][first_host:] = 2 * ranks["host_blocks"]  # it evicts after it has stored
    pools["worker"][first_host:] += len(workers)
    pools["root"] = np.arange(len(pools))
    # A node has at least one block. Only as many are touched as are ever in use.
    num_blocks = (pools["free_blocks"] * pools["caches"]).sum()
    nodes = np.empty(len(pools) + min(num_blocks, _MOST_NODES), state.NODE)
    roots = nodes[: len(pools)]
    roots["segment"], roots["end"] = NONE, 0
    roots["older"] = roots["newer"] = pools["root"]
    store = np.array([(len(pools), NONE)], state.NODE_STORE)
    return Cache(pools, nodes, store, segments, heads=np.full(len(segments), NONE, np.int32))


def _tournament(num_timers: int) -> NDArray[np.int64]:
    """For `lists.set_timer`, when no timer is set."""
    soonest = np.zeros(2 * num_timers, np.int64)
    soonest[num_timers:] = np.arange(num_timers)
    for node in reversed(range(1, num_timers)):
        soonest[node] = soonest[2 * node]
    return soonest
