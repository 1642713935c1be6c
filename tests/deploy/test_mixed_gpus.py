"""Pools of different kinds of GPU, in each way of running them."""

import subprocess
import sys
from typing import get_args

import pytest
import yaml
from msgspec.structs import replace

from deploy.doctor.gpus import check_gpus, read_gpus
from deploy.launch import check_machine, launched
from deploy.targets.describe import one_machine_notes
from deploy.targets.machines import GPU_PRODUCTS
from deploy.topology import is_of_kind
from harness.resolve import resolve
from splitserve.config.deployment import Network
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput
from tests.deploy.deployments import deployment_of
from tests.deploy.endpoint import tokens
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.deploy.targets.test_kubernetes import applied, gib, resources
from tests.deploy.targets.written import written
from tests.deploy.test_topology import assigned

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
MIXED = "2P@h100+3D@h200"


@pytest.fixture
def both_kinds(tmp_path, monkeypatch):
    """The even GPUs are H200s, and the odd ones H100s."""
    install_nvidia_smi(tmp_path, monkeypatch, products=(H200, H100))


def are_odd(workers):
    return [int(gpu) % 2 == 1 for gpus in workers for gpu in gpus]


def test_each_product_is_of_its_own_kind_alone():
    assert set(GPU_PRODUCTS) == set(get_args(Device)) - {"cpu"}
    for device, labels in GPU_PRODUCTS.items():
        for label in labels:
            product = label.replace("-", " ")
            assert [kind for kind in GPU_PRODUCTS if is_of_kind(product, kind)] == [device]


def test_a_pool_gets_its_kind_and_one_that_names_none_prefers_the_planned(both_kinds):
    assert are_odd(assigned("1Ptp2@h100+3D@h200")) == [True] * 2 + [False] * 3
    assert are_odd(assigned("1P+3D", "h100")) == [True] * 4
    assert len(set(assigned("8A", "h100"))) == 8
    with pytest.raises(BadInput, match="5D@h200 needs 5 h200, and this machine shows 4"):
        assigned("1P@h100+5D@h200")


def test_a_machine_of_one_kind_runs_only_its_pool(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, products=(H200,))
    deployment = deployment_of("2P@h100+3D", device="h200", worker_python=sys.executable)
    check_machine(deployment, ("router", "decode"))
    for parts in (("prefill",), ("router", "prefill", "decode")):
        with pytest.raises(BadInput, match=r"2P@h100 needs 2 h100.*serve --only"):
            check_machine(deployment, parts)


@needs_ai_dynamo
def test_workers_stay_on_their_kind_through_a_resplit(both_kinds, tmp_path, tiny_model):
    def deployment(layout):
        python = write_python(tmp_path, "mocker_python")
        settings = {"checkpoint": str(tiny_model), "network": Network(port=0), "device": "h200"}
        return deployment_of(layout, worker_python=python, **settings)

    with launched(deployment("1P@h100+1D@h200"), tmp_path / "state") as running:
        assert are_odd(each.devices for each in running.status().workers) == [True, False]
        with pytest.raises(BadInput, match="needs 1 b200"):
            running.resplit(deployment("1P@b200+1D@h200"))
        with pytest.raises(BadInput, match="name those of 2A too"):
            running.resplit(deployment("2A"))
        running.resplit(deployment("1P+1D@h100"))
        assert are_odd(each.devices for each in running.status().workers) == [False, True]
        assert len(tokens(running.url, "llama2-70b", [7] * 100, 5)) == 5


def test_an_emulated_split_of_two_kinds_needs_no_gpu(tmp_path):
    def planned_on(device):
        spec = Spec(model="llama3.1-8b", device=device, backend="emulated", port=0, link="network")
        return resolve(spec, parse_layout("1P+1D"))

    slow, fast = planned_on("l40s"), planned_on("h200")
    prefill = replace(slow.groups[0], pool=replace(slow.groups[0].pool, device="l40s"))
    with launched(replace(fast, groups=(prefill, fast.groups[1])), tmp_path) as running:
        assert len(tokens(running.url, "llama3.1-8b", [7] * 100, 5)) == 5
        workers = running.status().workers
        assert workers[0].blocks_total < workers[1].blocks_total
        assert workers[0].devices != workers[1].devices and workers[1].kv_bytes_received


def test_the_launcher_finds_each_kind_when_it_starts(both_kinds, tmp_path):
    deployment = deployment_of("2P@h100+3D", device="h200")
    script = (written(deployment, "shell", tmp_path / "out") / "launch.sh").read_text()
    [line] = [line for line in script.splitlines() if line.startswith("assigned=")]
    command = ["bash", "-c", f'python=$0; {line}; echo "$assigned"', sys.executable]
    found = subprocess.check_output(command, text=True).split()
    assert are_odd(found) == [True] * 2 + [False] * 3
    assert "h100 and h200 GPUs in one machine" in one_machine_notes(deployment)[-1]


def test_compose_is_written_only_where_the_kinds_can_be_seen(both_kinds, tmp_path, monkeypatch):
    file = written(deployment_of(MIXED), "compose", tmp_path / "out") / "compose.yaml"
    services = yaml.safe_load(file.read_text())["services"].values()
    found = [each["environment"].get("CUDA_VISIBLE_DEVICES", "") for each in services]
    assert are_odd(found) == [True] * 2 + [False] * 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(BadInput, match="on the machine that has them"):
        written(deployment_of(MIXED), "compose", tmp_path / "out")


def test_pods_are_pinned_and_sized_by_their_own_kind(tmp_path):
    deployment = deployment_of("2P@l40s+1Ddep8", device="gb200")
    components = applied(deployment, tmp_path)[1]

    def products(name):
        nodes = components[name].pod["affinity"]["nodeAffinity"]
        [term] = nodes["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        return {each["key"]: each["values"] for each in term["matchExpressions"]}

    assert products("prefill") == {"nvidia.com/gpu.product": ["NVIDIA-L40S"]}
    assert products("decode") == {"nvidia.com/gpu.product": ["NVIDIA-GB200"]}
    assert "affinity" not in components["router"].pod
    assert gib(components["prefill"].main["resources"]["limits"]["memory"]) == 40 + 45
    assert resources(deployment, tmp_path)["ComputeDomain"]["spec"]["numNodes"] == 2
    assert "ComputeDomain" not in resources(deployment_of("1Pdep4@gb200+1Ddep16@h200"), tmp_path)


@pytest.mark.parametrize(
    ("layout", "changes", "state"),
    [
        (MIXED, {}, "ok"),
        ("4A", {}, "ok"),
        ("5A", {}, "warning"),
        ("1P@h100+5D", {}, "fault"),
        ("1P@h100+5D", {"oversubscribe": True}, "ok"),
        ("1P@b200+1D", {"oversubscribe": True}, "fault"),
        ("1P@b200+1D", {"etcd": "http://127.0.0.1:2379"}, "ok"),
        ("1P@b200+1D@l40s", {"etcd": "http://127.0.0.1:2379"}, "fault"),
    ],
)
def test_the_doctor_counts_each_kind(both_kinds, layout, changes, state):
    spec = Spec(device="h200", layouts=(layout,), **changes)
    checks = {check.name: check for check in check_gpus(spec, read_gpus(), needed=True)}
    assert checks["gpus"].state == state
