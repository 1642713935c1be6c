from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deploy.supervisor.resplit import RunningWorker, moves
from splitserve.config.layout import Layout, Role, parse_layout
from tests.layouts import layouts


def workers_of(layout):
    return [
        (pool.role, pool.devices_per_worker) for pool in layout.pools for _ in range(pool.count)
    ]


def running_in(old, new, keep=True):
    return [RunningWorker(*each, keep and each in workers_of(new)) for each in workers_of(old)]


@given(layouts(), layouts(), st.booleans())
def test_moves_reach_the_target_within_the_devices_and_keep_a_decode_worker(old, new, keep):
    devices, running = max(old.num_devices, new.num_devices), Counter(workers_of(old))
    for move in moves(running_in(old, new, keep), new, devices):
        if isinstance(move, int):
            running[workers_of(old)[move]] -= 1
        else:
            running[move.role, move.devices_per_worker] += 1
        assert min(running.values()) >= 0
        assert sum(size * count for (_, size), count in running.items()) <= devices
        generating = sum(n for (role, _), n in running.items() if role is not Role.PREFILL)
        both = old.decode.devices_per_worker + new.decode.devices_per_worker
        assert generating or both + kept_prefill(old, new, keep) > devices
    assert +running == Counter(workers_of(new))


def kept_prefill(old, new, keep):
    both = keep and old.prefill and new.prefill and workers_of(old)[0] == workers_of(new)[0]
    return min(old.prefill.num_devices, new.prefill.num_devices) if both else 0


def test_only_the_worker_that_changes_role_is_touched():
    old, new = parse_layout("3P+5D"), parse_layout("2P+6D")
    assert moves(running_in(old, new), new, 8) == [2, new.decode]


def test_when_every_worker_gets_new_settings_no_pool_is_ever_short_of_more_than_one():
    old, new = parse_layout("3P+5D"), parse_layout("2P+6D")
    running = Counter(role for role, _ in workers_of(old))
    for move in moves(running_in(old, new, keep=False), new, 8):
        role, change = (workers_of(old)[move][0], -1) if isinstance(move, int) else (move.role, 1)
        running[role] += change
        assert running[Role.PREFILL] >= 1 and running[Role.DECODE] >= 5


KINDS = st.sampled_from(["h100", "h200"])


@given(layouts(), layouts(), st.lists(KINDS, min_size=4, max_size=4))
def test_no_kind_of_gpu_is_ever_used_beyond_the_old_or_the_new_layout(old, new, kinds):
    def on(layout, kinds):
        return [replace(p, device=kind) for p, kind in zip(layout.pools, kinds, strict=False)]

    def needs(pools):
        return Counter(pool.device for pool in pools for _ in range(pool.num_devices))

    before, after = on(old, kinds), on(new, kinds[2:])
    running = [
        RunningWorker(pool.role, pool.devices_per_worker, False, pool.device)
        for pool in before
        for _ in range(pool.count)
    ]
    used = needs(before)
    for move in moves(running, Layout(after[0] if new.prefill else None, after[-1]), 1000):
        if isinstance(move, int):
            used[running[move].device] -= running[move].num_devices
        else:
            used[move.device] += move.devices_per_worker
        assert used <= needs(before) | needs(after)
    assert used == needs(after)
