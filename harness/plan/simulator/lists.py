"""Queues and running lists that are threaded through the requests, and the timers."""

from harness.plan.simulator.compiling import compiled
from harness.plan.simulator.state import NONE, Array, Record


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
def start_running(rank: Record, requests: Array, slot: int) -> None:
    requests[slot].serial = rank.num_started
    rank.num_started += 1
    requests[slot].older = rank.newest
    requests[slot].newer = NONE
    if rank.newest != NONE:
        requests[rank.newest].newer = slot
    rank.newest = slot


@compiled
def stop_running(rank: Record, requests: Array, slot: int) -> None:
    request = requests[slot]
    if request.older != NONE:
        requests[request.older].newer = request.newer
    if request.newer != NONE:
        requests[request.newer].older = request.older
    else:
        rank.newest = request.older
    rank.num_admitted -= 1


@compiled
def set_timer(times: Array, soonest: Array, timer: int, time_ms: float) -> None:
    """`soonest` is a tournament over `times`, with the winner at 1 and the timers as leaves."""
    times[timer] = time_ms
    node = (len(times) + timer) >> 1
    while node:
        left, right = soonest[2 * node], soonest[2 * node + 1]
        soonest[node] = left if times[left] <= times[right] else right
        node >>= 1
