"""The simulator's records, and the lists that are threaded through them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

# numba gives a record's fields as attributes, which no type checker can follow.
Record = Any
Array = Any
F = TypeVar("F", bound=Callable[..., Any])

NONE = -1  # the end of a list, where compiled code cannot use None
NUM_BUCKETS = 1024


def compiled(function: F, is_entry: bool = False) -> F:
    """Nothing compiled here allocates, so arrays are passed without counting references.

    Only the entry point can be called from Python. Wrappers for the rest would double the time
    that compiling takes.
    """
    options = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
    if not is_entry:
        return cast(F, numba.njit(function, no_cpython_wrapper=True, **options))
    try:
        return cast(F, numba.njit(function, nogil=True, cache=True, **options))
    except RuntimeError:  # there is nowhere to write the cache
        return cast(F, numba.njit(function, nogil=True, **options))


def _record(ints: str, floats: str, int_type: type) -> np.dtype[np.void]:
    fields = [(name, np.float64) for name in floats.split()]
    return np.dtype([*fields, *((name, int_type) for name in ints.split())], align=True)


# A request in flight. While it decodes, nothing in it changes from step to step: its length is
# `offset` plus its worker's step number, and it is found again by `end_step`.
REQUEST = _record(
    ints="query prompt output length computed offset phase end_step handed_step has_run source "
    "older newer next",
    floats="arrived_ms first_token_ms",
    int_type=np.int32,
)

WORKER = _record(
    ints="pool only_prefills max_batch_size max_num_tokens block_size free_blocks "
    # The step being run, or the next; `phase` is that number modulo the block size.
    "step phase is_stepping "
    # `num_admitted` counts running and pulling. At most one prefill is left `unfinished`.
    "num_admitted num_decoding num_context_tokens num_pregrown newest unfinished in_flight "
    # The prefill chunks of the step being run.
    "num_prefill_tokens num_new_requests num_extra_decodes num_extra_context "
    "num_steps num_preemptions num_local num_counted_steps num_counted_decodes",
    floats="prefill_step_ms prefill_token_ms pair_ms decode_ms context_token_ms request_ms "
    "transfer_base_ms transfer_token_ms num_prefill_pairs "
    # Totals for the report. The last three are time in which a limit kept a request waiting.
    "busy_ms queue_ms handoff_ms kv_full_ms batch_full_ms budget_full_ms",
    int_type=np.int64,
)

# A worker's queues. The first three are in the order in which they are admitted.
PREEMPTED, INBOUND, WAITING, PULLING, PULLED, SAMPLING = range(6)
NUM_QUEUES = 6
QUEUE = _record(ints="head tail", floats="", int_type=np.int32)


@compiled
def push(queue: Record, requests: Array, slot: int) -> None:
    requests[slot].next = NONE
    if queue.head == NONE:
        queue.head = slot
    else:
        requests[queue.tail].next = slot
    queue.tail = slot


@compiled
def push_front(queue: Record, requests: Array, slot: int) -> None:
    requests[slot].next = queue.head
    if queue.head == NONE:
        queue.tail = slot
    queue.head = slot


@compiled
def pop(queue: Record, requests: Array) -> int:
    slot: int = queue.head
    queue.head = requests[slot].next
    return slot


@compiled
def start_running(worker: Record, requests: Array, slot: int) -> None:
    requests[slot].older = worker.newest
    requests[slot].newer = NONE
    if worker.newest != NONE:
        requests[worker.newest].newer = slot
    worker.newest = slot


@compiled
def stop_running(worker: Record, requests: Array, slot: int) -> None:
    request = requests[slot]
    if request.older != NONE:
        requests[request.older].newer = request.newer
    if request.newer != NONE:
        requests[request.newer].older = request.older
    else:
        worker.newest = request.older
    worker.num_admitted -= 1


@compiled
def set_timer(times: Array, soonest: Array, timer: int, time_ms: float) -> None:
    """`soonest` is a tournament over `times`, with the winner at 1 and the timers as leaves."""
    times[timer] = time_ms
    node = (len(times) + timer) >> 1
    while node:
        left, right = soonest[2 * node], soonest[2 * node + 1]
        soonest[node] = left if times[left] <= times[right] else right
        node >>= 1
