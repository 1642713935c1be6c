"""Which worker a prompt or a hand-off goes to, with and without cached prefixes."""

import random

import pytest
from msgspec.structs import replace

from splitserve.policy import bookkeeping, routing
from tests.splitserve.policy.fleet import COSTS, Fleet


def fleet_of(layout, queued=(), held=(), **options):
    fleet = Fleet(layout, **options)
    for worker, tokens in enumerate(queued):
        if tokens:
            fleet.give(worker, tokens)
    for worker, tokens in enumerate(held):
        fleet.hold(worker, tokens // 2000)
    return fleet


def test_with_no_hit_the_least_load_wins():
    draw = random.Random(0)
    for _ in range(200):
        queued = [draw.choice([0, 100 * draw.randrange(15)]) for _ in range(3)]
        held = [0] * 3 + [2000 * draw.randrange(40) for _ in range(3)]
        fleet = fleet_of("3P+3D", queued, held)
        assert queued[fleet.send(draw.randrange(1, 8000))] == min(queued)
        assert held[fleet.hand_off(500, ())] == min(held[3:])


def test_ties_take_turns():
    fleet, chosen = Fleet("3A"), []
    for _ in range(4):
        chosen.append(fleet.verdicts[slot := fleet.arrive(9)])
        fleet.leave(slot)
    assert chosen == [0, 1, 2, 0]


@pytest.mark.parametrize(("pair_ms", "chosen"), [(0, 0), (1e-4, 1)])
def test_a_long_prompt_counts_by_its_attention(pair_ms, chosen):
    fleet = fleet_of("2P+1D", [5000], costs=replace(COSTS, pair_ms=pair_ms), concurrency=99)
    for _ in range(12):
        fleet.give(1, 500)
    assert fleet.send(500) == chosen


def test_a_worker_that_is_overdue_gets_no_more_until_it_answers():
    fleet = Fleet("1P+1D")
    stuck = fleet.give(0, 1000)
    fleet.at(1000)
    slot = fleet.arrive(500)
    assert slot not in fleet.verdicts
    bookkeeping.prefilled(fleet.books, stuck, fleet.now_ms)
    fleet.at(1000)
    assert fleet.verdicts[slot] == 0


def test_a_hybrid_prefills_locally_when_the_prefill_pool_is_behind():
    assert fleet_of("1P+1A", [1000, 0], [0, 300_000]).send(500) == 0
    assert fleet_of("1P+1A", [19_000, 0], [0, 300_000]).send(500) == 1
    assert fleet_of("1P+1D", [19_000, 0], [0, 300_000]).send(500) is None


def test_a_prompt_waits_for_the_prefill_worker_that_has_it_unless_that_costs_too_much():
    assert fleet_of("2P+1D", [0, 6000]).send(4100, [0, 4000, 0]) == 1
    assert fleet_of("2P+1D", [0, 40_000]).send(4100, [0, 4000, 0]) == 0


def test_a_prompt_that_is_late_anywhere_goes_where_it_is_cached():
    assert fleet_of("2P+1D", [0, 25_000]).send(31_000, [0, 30_000, 0]) == 1


def test_a_system_prompt_reaches_every_idle_worker_but_a_conversation_stays_put():
    fleet, cached, chosen = Fleet("3A"), [256, 0, 0], []
    for _ in range(60):
        chosen.append(fleet.verdicts[slot := fleet.arrive(300, list(cached))])
        cached[chosen[-1]] = 256
        fleet.leave(slot)
    assert chosen[:20] == [0] * 20 and chosen[-3:] == [0, 1, 2]
    fleet.books.state[0].turn += 100 * routing.PASSED_OVER_ROUNDS
    for prompt, cached in ((2100, [2000, 256, 256]), (30_100, [30_000, 0, 0])):
        slot = fleet.arrive(prompt, cached)
        assert fleet.verdicts[slot] == 0
        fleet.leave(slot)


def test_a_small_hit_does_not_outweigh_a_queue():
    assert fleet_of("2P+1D", [0, 3000]).send(4100, [0, 32, 0]) == 0
    assert fleet_of("2A", [0, 3000]).send(4100, [0, 32]) == 0


def test_a_turn_follows_its_conversation_until_that_worker_is_too_slow():
    assert fleet_of("2A", held=[0, 60_000]).send(20_100, [0, 20_000]) == 1
    assert fleet_of("2A", held=[0, 800_000]).send(20_100, [0, 20_000]) == 0


def test_a_hybrid_sends_a_short_turn_to_the_worker_that_holds_its_conversation():
    held = [0, 200_000, 210_000]
    assert fleet_of("1P+2A", held=held).send(3450, [2000, 0, 3400]) == 2
    assert fleet_of("1P+2A", held=held).send(3450) == 0
    assert fleet_of("1P+2D", held=held).send(3450, [2000, 0, 3400]) == 0


def test_a_hand_off_prefers_the_worker_with_fewer_blocks_to_pull():
    assert fleet_of("1P+2D", held=[0, 50_000, 52_000]).hand_off(4100, [0, 0, 4000]) == 2
    assert fleet_of("1P+2D", held=[0, 50_000, 500_000]).hand_off(4100, [0, 0, 4000]) == 1
