"""`serve` starts no split whose KV would silently take a slower path than its plan's."""

import pytest

from deploy import launch
from deploy.doctor.findings import Check
from harness.cli.main import main
from splitserve.config.deployment import Network
from splitserve.errors import BadInput
from tests.deploy.deployments import deployment_of, planned
from tests.deploy.nvidia import install_nvidia_smi


@pytest.fixture(autouse=True)
def gpus(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


def test_a_pool_on_a_machine_of_its_own_needs_rdma_or_a_chosen_interface(monkeypatch):
    network = Network(etcd="http://127.0.0.1:2379", advertise="127.0.0.1")
    deployment = deployment_of("1P+1D", network=network, worker_python="sh")
    monkeypatch.setattr(launch, "rdma_ports", lambda: ["mlx5_0:1"])
    launch.check_machine(deployment, ["decode"])
    monkeypatch.setattr(launch, "rdma_ports", list)
    launch.check_machine(deployment, ["router"])
    launch.check_machine(deployment, ["prefill", "decode"])
    with pytest.raises(BadInput, match="no RDMA port"):
        launch.check_machine(deployment, ["decode"])
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    launch.check_machine(deployment, ["decode"])


def test_kv_in_virtual_memory_needs_workers_that_can_map_it(monkeypatch):
    monkeypatch.setattr(launch, "check_sharing", lambda: Check("", "warning", "it fails", "Fix it"))

    def check(layout, has_window):
        deployment = deployment_of(layout, has_sliding_window=has_window, worker_python="sh")
        launch.check_machine(planned(deployment))

    check("1P+1D", has_window=False)
    check("2A", has_window=True)
    with pytest.raises(BadInput, match="it fails"):
        check("1P+1D", has_window=True)


@pytest.mark.parametrize(("given", "link"), [("", "network"), ("--link nvlink", "nvlink")])
def test_a_split_over_several_machines_is_planned_on_the_network(monkeypatch, capsys, given, link):
    def stop(spec, *others):
        raise BadInput(f"planned on {spec.link}")

    monkeypatch.setattr("harness.cli.serve.resolve_as_planned", stop)
    flags = "--model llama3.1-8b --device h200 --layout 1P+1D --only decode"
    flags += f" --etcd http://127.0.0.1:2379 --advertise 127.0.0.1 {given}"
    assert main(["serve", *flags.split()]) == 2
    assert f"planned on {link}" in capsys.readouterr().err
