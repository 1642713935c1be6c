"""The routing policy, with and without cached prefixes."""

import random

from splitserve.policy import routing
from splitserve.policy.routing import Pace, Pools, Workers, route_handoff, route_prompt

PACE = Pace(
    step_ms=20.0,
    token_ms=0.1,
    pair_ms=0.0,
    context_token_ms=1e-4,
    max_num_tokens=2048.0,
)
SPLIT = Pools(PACE, PACE, is_hybrid=False, ttft_ms=2000.0, tpot_ms=100.0)
HYBRID = SPLIT._replace(is_hybrid=True)


def workers(num_prefill, cached, queued=None, held=None):
    idle = [0] * len(cached)
    held = held or idle
    in_flight = [tokens // 2000 for tokens in held]
    return Workers(num_prefill, 0.0, queued or idle, idle, idle, held, in_flight, cached)


def test_with_no_hit_the_least_load_wins_and_ties_take_turns():
    draw = random.Random(0)
    for turn in range(2000):
        first, size = draw.randrange(3), draw.randrange(3, 7)
        queued = [draw.choice([0, draw.randrange(20_000)]) for _ in range(size)]
        held = [0] * first + [draw.choice([0, draw.randrange(400_000)]) for _ in range(first, size)]
        seen, prompt = workers(first, [0] * size, queued, held), draw.randrange(1, 8000)
        loads = [routing.QUEUED_WEIGHT * queued[index] + held[index] for index in range(size)]
        assert loads[route_handoff(SPLIT, seen, turn)] == min(loads[first:])
        chosen = route_prompt(SPLIT, seen, prompt, turn)
        assert chosen < (first or size) and loads[chosen] == min(loads[: first or size])
    assert [route_prompt(SPLIT, workers(0, [0] * 3), 9, turn) for turn in range(4)] == [0, 1, 2, 0]


def test_a_long_prompt_counts_by_its_attention_until_it_should_be_done():
    """One worker has a prompt of 50,000 tokens, and the other 60,000 tokens of short ones."""
    pools = SPLIT._replace(prefill=PACE._replace(pair_ms=1e-5))
    seen, queue = workers(2, [0, 0, 0], queued=[50_000, 60_000, 0]), routing.PromptQueue()
    queue.add(routing.prompt_ms(pools, seen, 0, 50_000), now_ms=100)
    assert queue.due_ms == 100 + 5000 + 12_500
    seen = seen._replace(due_ms=[queue.due_ms, 0, 0])
    assert route_prompt(pools, seen._replace(now_ms=100), 500, 0) == 1
    assert route_prompt(pools, seen._replace(now_ms=15_000), 500, 1) == 0


def test_a_worker_that_is_overdue_still_counts_as_busy():
    seen = workers(2, [0, 0, 0], queued=[9000, 100, 0])._replace(due_ms=[5, 1010, 0], now_ms=1000)
    assert route_prompt(SPLIT, seen, 500, 0) == 1


def test_a_hybrid_prefills_locally_when_the_prefill_pool_nears_the_bound():
    held = [0, 500_000]
    assert route_prompt(HYBRID, workers(1, [0, 0], [9000, 0], held), 500, 0) == 0
    assert route_prompt(HYBRID, workers(1, [0, 0], [19_000, 0], held), 500, 0) == 1


def test_a_prompt_waits_for_the_prefill_worker_that_has_it_but_not_past_the_bound():
    assert route_prompt(SPLIT, workers(2, [0, 4000, 0], queued=[0, 6000, 0]), 4100, 0) == 1
    assert route_prompt(SPLIT, workers(2, [0, 4000, 0], queued=[0, 19_000, 0]), 4100, 0) == 0


def test_a_prompt_that_is_late_anywhere_goes_where_it_is_soonest():
    assert route_prompt(SPLIT, workers(2, [0, 30_000, 0], queued=[0, 25_000, 0]), 31_000, 0) == 1


def test_a_system_prompt_reaches_every_idle_worker_but_a_conversation_stays_put():
    cached, last_turn, chosen = [256, 0, 0], [0, 0, 0], []
    for turn in range(60):
        seen = workers(0, cached)._replace(last_turn=last_turn)
        chosen.append(index := route_prompt(SPLIT, seen, 300, turn))
        cached[index], last_turn[index] = 256, turn
    assert chosen[:20] == [0] * 20 and chosen[-3:] == [0, 1, 2]
    assert route_prompt(SPLIT, workers(0, [2000, 256, 256]), 2100, 1000) == 0
    assert route_prompt(SPLIT, workers(0, [30_000, 0, 0]), 30_100, 1000) == 0  # it would be late


def test_a_small_hit_does_not_outweigh_a_queue():
    assert route_prompt(SPLIT, workers(2, [0, 32, 0], queued=[0, 3000, 0]), 4100, 0) == 0
    assert route_prompt(SPLIT, workers(0, [0, 32], queued=[0, 3000]), 4100, 0) == 0


def test_a_turn_follows_its_conversation_until_that_worker_is_too_slow():
    assert route_prompt(SPLIT, workers(0, [0, 20_000], held=[0, 60_000]), 20_100, 0) == 1
    assert route_prompt(SPLIT, workers(0, [0, 20_000], held=[0, 1_500_000]), 20_100, 0) == 0


def test_a_hybrid_sends_a_short_turn_to_the_worker_that_holds_its_conversation():
    held = [0, 200_000, 210_000]
    assert route_prompt(HYBRID, workers(1, [3000, 0, 3400], held=held), 3450, 0) == 2
    assert route_prompt(HYBRID, workers(1, [0, 0, 0], held=held), 3450, 0) == 0
    assert route_prompt(SPLIT, workers(1, [3000, 0, 3400], held=held), 3450, 0) == 0


def test_a_hand_off_prefers_the_worker_with_fewer_blocks_to_pull():
    assert route_handoff(SPLIT, workers(1, [0, 0, 4000], held=[0, 50_000, 52_000]), 0) == 2
    assert route_handoff(SPLIT, workers(1, [0, 0, 4000], held=[0, 50_000, 500_000]), 0) == 1


def test_admission_expects_only_the_hits_of_workers_that_compute_prompts():
    assert routing.expected_hits(SPLIT, workers(2, [0, 100, 300, 50])) == (100, 50)
    assert routing.expected_hits(HYBRID, workers(2, [0, 100, 300, 50])) == (300, 50)
    assert routing.expected_hits(SPLIT, workers(0, [0, 100])) == (100, 0)


def test_below_p99_a_prompt_that_will_be_late_leaves_the_short_queue_to_others():
    """The queues take 0.1, 1, 3 and 5 s, and the last is over the limit of twice the bound."""
    lenient, queued = SPLIT._replace(percentile=90.0), [1000, 10_000, 30_000, 50_000]
    seen = workers(0, [0] * 4, queued)
    assert route_prompt(lenient, seen, 25_000, 0) == 2
    assert route_prompt(lenient, seen, 5000, 0) == route_prompt(SPLIT, seen, 25_000, 0) == 0
    assert route_prompt(lenient, workers(0, [512, 512, 0, 0], queued), 25_000, 0) == 1
    assert route_prompt(lenient, workers(2, [0] * 4, queued), 25_000, 0) == 1
