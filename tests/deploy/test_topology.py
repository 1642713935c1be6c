from itertools import combinations, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy.topology import assign_gpus, distance, parse_topology, place, visible_gpus
from splitserve.config.layout import parse_layout
from splitserve.errors import BadInput
from tests.deploy.nvidia import install_nvidia_smi, matrix, two_sockets


def assigned(layout, planned="rtx-pro-6000"):
    return [tuple(map(int, gpus)) for gpus in assign_gpus(parse_layout(layout).pools, planned)]


def test_the_matrix_is_read_without_its_nics_and_underlining():
    links = parse_topology(matrix(two_sockets))
    assert links == {(str(a), str(b)): two_sockets(a, b) for a, b in permutations(range(8), 2)}


@given(st.text(alphabet="GPU012 \tXNV\n\x1b[m"))
def test_any_text_parses_to_links_between_distinct_gpus(text):
    assert all(a != b for a, b in parse_topology(text))


def test_tensor_parallel_groups_follow_nvlink_bridges_that_skip_indices(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, link=lambda a, b: "NV4" if a % 4 == b % 4 else "SYS")
    assert sorted(assigned("1Ptp2+3Dtp2")) == [(0, 4), (1, 5), (2, 6), (3, 7)]


def test_a_small_split_stays_on_one_switch(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,4,6,7")
    assert sorted(assigned("1P+1D")) == [(6,), (7,)]


def test_every_prefill_worker_shares_a_switch_with_a_decode_worker(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)
    prefill = [gpus[0] for gpus in assigned("3P+5D")[:3]]
    assert len({gpu // 2 for gpu in prefill}) == 3
    assert {gpu // 4 for gpu in prefill} == {0, 1}


@settings(max_examples=15)
@given(
    st.permutations(range(6)),
    st.sampled_from(["2P+4D", "2P+2Dtp2", "1P+1Dtp4", "1Ptp2+3D", "3Atp2"]),
)
def test_placement_is_as_good_as_an_exhaustive_search(shuffle, text):
    layout = parse_layout(text)
    links = {
        (str(a), str(b)): two_sockets(shuffle[a], shuffle[b]) for a, b in permutations(range(6), 2)
    }
    apart = {pair: distance(link) for pair, link in links.items()}
    sizes = [pool.tp for pool in layout.pools for _ in range(pool.count)]
    num_prefill = layout.prefill.num_devices if layout.prefill else 0

    def cost(order):
        groups = [order[sum(sizes[:i]) : sum(sizes[: i + 1])] for i in range(len(sizes))]
        within = [pair for group in groups for pair in combinations(group, 2)]
        across = product(order[:num_prefill], order[num_prefill:])
        return sum(map(apart.get, within)), sum(map(apart.get, across))

    chosen = [gpu for gpus in place(layout.pools, list("012345"), links) for gpu in gpus]
    assert len(set(chosen)) == layout.num_devices
    assert cost(chosen) == min(map(cost, permutations("012345", layout.num_devices)))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("5, 2", ["5", "2"]),
        ("GPU-3abc,1", ["GPU-3abc", "1"]),
        ("0,9,1", ["0"]),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(tmp_path, monkeypatch, setting, expected):
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert visible_gpus() == expected


def test_oversubscribed_workers_wrap_around_but_a_group_never_shares(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, count=2)
    assert assigned("2P+1Dtp2") == [(0,), (1,), (0, 1)]
    with pytest.raises(BadInput, match="needs 4 GPUs of its own"):
        assigned("1Atp4")


def test_a_machine_without_gpus_is_refused_with_a_way_forward(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match="--backend emulated"):
        assigned("8A")
