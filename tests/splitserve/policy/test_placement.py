"""Where the turn of a session goes, and what host memory and states change in the books."""

import pytest
from msgspec.structs import replace

from splitserve.policy import bookkeeping
from tests.splitserve.policy.fleet import COSTS, Fleet


def session_fleet(layout, **options):
    fleet = Fleet(layout, **options)
    fleet.books.rules[0].has_sessions, fleet.books.rules[0].shared_tokens = 1, 3000
    return fleet


def test_a_turn_stays_with_its_context_on_a_worker_that_is_short_of_room():
    chosen = []
    for fleet in (Fleet("2A"), session_fleet("2A")):
        fleet.hold(1, 20, context=50_000)
        chosen.append(fleet.send(90_500, [3000, 90_000]))
    assert chosen == [0, 1]


def test_a_turn_waits_while_no_worker_has_room():
    fleet = session_fleet("2A", engine={"max_batch_size": 4})
    for worker in range(2):
        fleet.hold(worker, 4)
    assert fleet.send(9500, [3000, 9000]) is None


def test_the_shared_head_does_not_draw_every_new_session_to_one_worker():
    fleet, chosen = session_fleet("3A"), []
    for _ in range(3):
        chosen.append(fleet.verdicts[slot := fleet.arrive(4000, [3000, 0, 0])])
        fleet.leave(slot)
    assert chosen == [0, 1, 2]


def test_a_hybrid_keeps_a_next_turn_and_sends_a_new_context_to_prefill():
    assert session_fleet("1P+2A").send(12_500, [11_500, 0, 12_000]) == 2
    assert session_fleet("1P+2A").send(12_500, [3000, 3000, 3000]) == 0


@pytest.mark.parametrize("make", [Fleet, session_fleet])
@pytest.mark.parametrize(("host_token_ms", "chosen"), [(0.002, 1), (2.0, 0)])
def test_a_load_from_host_memory_is_weighed_against_computing(make, host_token_ms, chosen):
    fleet = make("2A", costs=replace(COSTS, host_token_ms=host_token_ms))
    fleet.books.workers[1].on_host = 9000
    assert fleet.send(9500, [0, 9000]) == chosen


def test_a_hit_in_either_tier_ends_at_a_saved_state():
    books = Fleet("1A", engine={"state_interval": 512}).books
    bookkeeping.note_cached(books, worker := books.workers[0], 600, 1600)
    assert (worker.cached, worker.on_host) == (1536, 1024)


@pytest.mark.parametrize(("state_blocks", "chosen"), [(0, 0), (30_000, None)])
def test_states_take_room_beside_the_kv(state_blocks, chosen):
    fleet = Fleet("1A", engine={"state_blocks": state_blocks})
    fleet.hold(0, 3)
    assert fleet.send(100) == chosen
