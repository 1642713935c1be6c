"""The simulator's records. numba reads their fields as attributes."""

from typing import Any, NamedTuple

import numpy as np

from splitserve.policy.books import NONE as NONE
from splitserve.policy.books import Books
from splitserve.policy.step_costs import TERMS

Record = Any
Array = Any

NUM_BUCKETS = 1024


def _record(ints: str, floats: str, int_type: type = np.int64) -> np.dtype[np.void]:
    fields = [(name, np.float64) for name in floats.split()]
    return np.dtype([*fields, *((name, int_type) for name in ints.split())], align=True)


# A request in flight. While it decodes, nothing in it changes from step to step: its length is
# `offset` plus its rank's clock, and it is found again by `end_clock`.
REQUEST = _record(
    ints="query prompt final_length length computed offset phase end_clock joined_clock has_run "
    # A pull is of `num_pulled` tokens from the rank `source`, or from host memory if that is NONE.
    "source num_pulled older newer next serial "
    # The nodes at which its published blocks end: here, on `source`, and in the router's belief.
    "held leased expected",
    floats="sent_ms prefilled_ms first_token_ms",
    int_type=np.int32,
)

# The requests and the KV of one attention-dp rank. Any other worker is one rank.
RANK = _record(
    ints="worker max_batch_size max_num_tokens tokens_fed prefill_first block_size free_blocks "
    # `clock` counts the tokens that a request decoding all along would have gained, and `phase`
    # is that modulo the block size. The step being run advances it by `gain`.
    "clock phase gain "
    # `num_admitted` counts running and pulling. At most one prefill is left `unfinished`.
    "num_requests num_admitted num_decoding num_context_tokens newest unfinished "
    # Hand-offs that have yet to decode, and those of them that came with their next block.
    "num_joined num_pregrown "
    # The prefix cache. Cached blocks count as free. `num_started` gives each request its `serial`.
    "caches root num_cached num_started "
    # A hit ends at a multiple of `hit_blocks`. `host` is its tier's pool, if it has `host_blocks`.
    "state_blocks hit_blocks host host_blocks "
    # The prefill chunks of the step being run.
    "num_chunk_tokens num_new_requests num_extra_decodes num_extra_context num_preemptions",
    floats="num_prefill_pairs queue_ms",
)

WORKER = _record(
    ints="pool only_prefills first_rank end_rank is_stepping is_woken num_quiet_steps "
    # Of the step under way, with `step_ms` and `step_end_ms`; and the steps that its timer skips.
    "num_decodes limit num_skipped "
    "num_steps num_preemptions num_local num_prefill_tokens num_counted_steps num_counted_decodes",
    # Totals for the report. The last three are time in which a limit kept a request waiting.
    floats="tokens_per_step step_ms step_end_ms busy_ms queue_ms prefill_ms handoff_ms "
    "kv_full_ms batch_full_ms budget_full_ms",
)

RUN = _record(
    ints="num_prefill caches overlaps_steps holds_first_token resamples_first_token "
    "max_in_flight is_closed_loop max_late "
    # `next_query` is the next to arrive. In a closed loop, `num_sent` have been given their times.
    "next_query num_sent num_slots num_free_slots num_woken num_skipping "
    "num_late_ttft num_late_tpot "
    # Of sessions, whose `next_query` only counts arrivals.
    "num_paused last_primer has_settled",
    floats="ttft_bound_ms tpot_bound_ms mean_ingress_ms delivery_ms last_sent_ms ended_ms "
    "settle_ms settled_ms",
)

# The turns that wait for one answer are a list. `wait_ms` is from that answer to the arrival.
TURN = _record(ints="first_follower next_follower is_last", floats="wait_ms", int_type=np.int32)

# A rank's queues. The first three are in the order in which they are admitted.
PREEMPTED, INBOUND, WAITING, UNNOTICED, PULLING, PULLED, LOADED, SAMPLING, SAMPLED = range(9)
NUM_QUEUES = 9
QUEUE = _record(ints="head tail", floats="")

# Tokens that some queries have in common, from `start` to where the segment below it starts.
SEGMENT = _record(ints="parent start", floats="", int_type=np.int32)
NODE = _record(
    ints="root segment parent start end num_holders older newer next", floats="", int_type=np.int32
)
NODE_STORE = _record(ints="num_used deleted", floats="")

COST_TERMS = _record(ints="", floats=" ".join(TERMS))


class Cache(NamedTuple):
    """Every pool's `prefix_tree`. The root of pool `p` is node `p`."""

    # `RANK`s: the ranks, then for each worker the prompts that the router expects it to get, and
    # then each rank's tier of host memory, whose `worker` is its place in `World.cached`.
    pools: Array
    nodes: Array
    store: Array  # of one record
    # One for each segment.
    segments: Array
    heads: Array


class World(NamedTuple):
    """Prefill workers come first. Timer `2 * r` ends the step of the worker whose first rank is
    `r`, and timer `2 * r + 1` ends rank `r`'s pull.
    """

    run: Array  # of one record
    # One for each query.
    arrivals_ms: Array
    prompt_lens: Array
    output_lens: Array
    ttft_ms: Array
    latency_ms: Array
    cached_lens: Array  # with a cache
    host_lens: Array  # likewise
    is_warmup: Array  # if any is
    turns: Array  # of sessions
    paused: Array  # a heap of those turns whose arrivals are known
    requests: Array
    free_slots: Array
    # One for each worker.
    workers: Array
    cached: Array  # of the request being routed; then the same for each one's host memory
    woken: Array
    # One for each rank.
    ranks: Array
    queues: Array
    growers: Array
    buckets: Array
    # One for each pool.
    terms: Array
    dense_ms: Array  # [pool, tokens]

    times: Array
    soonest: Array
    books: Books  # the dispatcher's, with a ticket for each of `requests`
    cache: Cache
