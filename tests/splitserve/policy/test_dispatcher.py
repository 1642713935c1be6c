"""Who goes next, who waits and who is refused."""

import pytest
from msgspec.structs import replace

from splitserve.policy import dispatcher, queue
from splitserve.policy.books import count_workers
from tests.splitserve.policy.fleet import BOUNDS, CAP_MS, Fleet, assert_empty


def full(**rules):
    """One worker whose only place is taken, and the request that has it."""
    fleet = Fleet("1A", engine={"max_batch_size": 1}, **rules)
    return fleet, fleet.hold(0, 1)[0]


def order_served(fleet, holder):
    served = []
    while True:
        known = set(fleet.verdicts)
        fleet.leave(holder)
        if not (fresh := fleet.verdicts.keys() - known):
            assert_empty(fleet.books)
            return served
        (holder,) = fresh
        served.append(holder)


def overloaded(**rules):
    """After a quiet time, two requests have reached the cap, and a third is waiting."""
    fleet = Fleet("1A", engine={"max_batch_size": 1}, **rules)
    for _ in range(10):
        fleet.leave(fleet.arrive(100))
    fleet.verdicts.clear()
    fleet.hold(0, 1)
    fleet.arrive(100)
    fleet.at(10)
    fleet.arrive(100)
    fleet.at(CAP_MS + 10)
    fleet.arrive(100)
    return fleet


def test_a_prompt_is_held_until_a_worker_can_start_and_goes_to_the_first_that_can():
    fleet = Fleet("2P+1D")
    fleet.give(0, 12_000)
    sooner = fleet.give(1, 15_000)
    slot = fleet.arrive(500)
    fleet.at(100)
    assert slot not in fleet.verdicts
    fleet.leave(sooner)
    assert fleet.verdicts[slot] == 1


def test_those_who_can_be_on_time_go_first_in_the_order_of_their_deadlines():
    fleet, holder = full()
    late = fleet.arrive(100)
    fleet.at(2500)
    hopeless, first, second = fleet.arrive(30_000), fleet.arrive(900), fleet.arrive(100)
    assert order_served(fleet, holder) == [first, second, late, hopeless]


def test_a_late_request_is_served_at_the_cap_although_there_is_no_room():
    fleet, _ = full()
    slot = fleet.arrive(100)
    fleet.at(CAP_MS - 1)
    assert slot not in fleet.verdicts
    fleet.at(CAP_MS)
    assert fleet.verdicts[slot] == 0


def test_a_higher_priority_goes_first_but_only_within_its_own_key():
    fleet, holder = full()
    low, high = fleet.arrive(100, priority=-1), fleet.arrive(100, priority=5)
    usual = fleet.arrive(100)
    assert order_served(fleet, holder) == [high, usual, low]
    fleet, holder = full()
    other, high = fleet.arrive(100, tenant=1), fleet.arrive(100, priority=5)
    assert order_served(fleet, holder) == [other, high]


def test_the_key_that_is_using_the_least_goes_first():
    fleet = Fleet("1A", engine={"max_batch_size": 2})
    holder, _ = fleet.hold(0, 2)
    flood = [fleet.arrive(100) for _ in range(5)]
    modest = fleet.arrive(100, tenant=1)
    fleet.leave(holder)
    assert fleet.verdicts == {modest: 0}
    fleet.leave(modest)
    assert fleet.verdicts[flood[0]] == 0


def test_a_burst_that_can_be_on_time_is_all_served():
    fleet = Fleet("1A")
    slots = [fleet.arrive(400) for _ in range(40)]
    for done, slot in enumerate(slots):
        fleet.at(done * 45)
        assert fleet.verdicts[slot] == 0
        fleet.leave(slot)
    assert_empty(fleet.books)


def test_an_overload_refuses_at_once_and_names_the_bound():
    fleet = overloaded()
    assert [*fleet.verdicts.values()] == [0, dispatcher.REFUSE_TPOT]
    assert fleet.send(100) == dispatcher.REFUSE_TPOT


@pytest.mark.parametrize("layout", ["1A", "1P+1D"])
@pytest.mark.parametrize("has_sessions", [False, True])
def test_a_burst_that_reaches_the_cap_together_is_refused_for_what_held_it(layout, has_sessions):
    bounds = replace(BOUNDS, tpot_ms=25)  # so that no hand-off can wait for a place
    fleet = Fleet(layout, engine={"max_batch_size": 1}, bounds=bounds)
    fleet.books.rules[0].has_sessions = has_sessions
    for _ in range(10):
        fleet.leave(fleet.arrive(100))
    fleet.hold(len(fleet.books.workers) - 1, 1)
    burst = [fleet.arrive(100) for _ in range(4)]
    fleet.at(CAP_MS)
    assert [fleet.verdicts[slot] for slot in burst] == [0, *[dispatcher.REFUSE_TPOT] * 3]


def test_an_overload_spares_a_key_that_is_within_its_share_and_a_request_that_was_admitted():
    fleet = overloaded()
    assert fleet.send(100, tenant=1) is None
    assert fleet.send(100, is_admitted=1) is None


def test_a_benchmark_refuses_nothing_but_notes_the_overload():
    fleet = overloaded(may_refuse=False)
    assert [*fleet.verdicts.values()] == [0, 0]
    assert fleet.books.state[0].has_overloaded


def test_a_full_queue_refuses_only_those_who_would_be_last():
    fleet, _ = full(max_queued=2)
    assert [fleet.send(100) for _ in range(3)] == [None, None, dispatcher.REFUSE_QUEUE_FULL]
    assert fleet.send(100, tenant=1) is None


def test_the_clients_that_a_closed_loop_was_planned_for_never_wait():
    fleet, _ = full(concurrency=3)
    assert [fleet.send(100) for _ in range(3)] == [0, 0, None]


def test_without_bounds_a_request_waits_for_room_however_long_that_takes():
    fleet, holder = full(bounds=None)
    slot = fleet.arrive(100)
    fleet.at(10 * CAP_MS)
    assert order_served(fleet, holder) == [slot]


def test_those_who_wait_are_told_when_the_last_worker_goes():
    fleet, _ = full()
    slot = fleet.arrive(100)
    fleet.books.workers[0].is_usable = 0
    count_workers(fleet.books)
    fleet.at(100)
    assert fleet.verdicts[slot] == dispatcher.NO_WORKER


def test_a_backlog_of_late_requests_is_not_read_again_at_each_arrival(monkeypatch):
    fleet, holder = full(may_refuse=False)
    late = [fleet.arrive(100) for _ in range(200)]
    fleet.at(CAP_MS / 2)
    reads, slack_ms = [], queue.slack_ms
    monkeypatch.setattr(queue, "slack_ms", lambda *given: reads.append(1) or slack_ms(*given))
    on_time = fleet.arrive(100)
    assert 0 < len(reads) < 10
    assert order_served(fleet, holder) == [on_time, *late]
