from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from deploy.supervisor.resplit import moves
from splitserve.config.layout import Role, parse_layout
from tests.layouts import layouts


def workers_of(layout):
    return [(pool.role, pool.tp) for pool in layout.pools for _ in range(pool.count)]


@given(layouts(), layouts(), st.booleans())
def test_moves_reach_the_target_within_the_devices_and_keep_a_decode_worker(old, new, keep):
    devices, running = max(old.num_devices, new.num_devices), Counter(workers_of(old))
    for move in moves(workers_of(old), new, devices, keep=keep):
        running[move.role, move.tp] += 1 if move.starts else -1
        assert min(running.values()) >= 0
        assert sum(tp * count for (_, tp), count in running.items()) <= devices
        generating = sum(n for (role, _), n in running.items() if role is not Role.PREFILL)
        assert generating or old.decode.tp + new.decode.tp + kept_prefill(old, new, keep) > devices
    assert +running == Counter(workers_of(new))


def kept_prefill(old, new, keep):
    both = keep and old.prefill and new.prefill and old.prefill.tp == new.prefill.tp
    return min(old.prefill.num_devices, new.prefill.num_devices) if both else 0


def test_only_the_worker_that_changes_role_is_touched():
    order = moves(workers_of(parse_layout("3P+5D")), parse_layout("2P+6D"), 8)
    assert order == [(False, Role.PREFILL, 1), (True, Role.DECODE, 1)]
