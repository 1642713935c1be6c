import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.backends import BACKENDS
from deploy.doctor import sharing
from deploy.doctor.gpus import check_gpus, read_gpus
from deploy.doctor.link import check_link
from deploy.doctor.network import check_network, check_ports
from deploy.doctor.software import check_cores, check_worker_python
from harness.cli.main import main
from harness.doctor import has_virtual_kv
from splitserve.config.spec import Spec
from tests.deploy.nvidia import install_nvidia_smi


def doctor(*arguments, limit="-n hard"):
    command = [sys.executable, "-c", "from harness.cli.main import main; exit(main())", "doctor"]
    script = f'ulimit {limit}; exec "$@"'
    return subprocess.run(
        ["bash", "-c", script, "-", *command, *arguments], capture_output=True, text=True
    )


def gpu_checks(**spec):
    checks = check_gpus(Spec(**{"device": "rtx-pro-6000"} | spec), read_gpus(), needed=True)
    return {check.name: check for check in checks}


def test_a_real_nixl_read_is_timed_and_a_low_descriptor_limit_warns():
    done = doctor("--json", limit="-n 1024")
    findings = json.loads(done.stdout)
    assert (done.returncode, findings["format"], findings["ok"]) == (0, 1, True)
    assert findings["link"]["nixl_gb_per_s"] > 0 < findings["link"]["copy_gb_per_s"]
    assert any("512 streams" in line and "--ulimit" in line for line in findings["warnings"])


def test_a_gpu_spec_on_a_machine_without_gpus_fails_with_remedies(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, count=0)
    done = doctor("--device", "h100")
    assert done.returncode == 1
    assert "--gpus all" in done.stdout
    assert "lacks" in done.stdout and "--worker-python" in done.stdout


def test_a_link_that_falls_back_to_tcp_is_named(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    check, rate = check_link(on_gpus=False)
    assert rate.over_tcp
    assert check.state == "warning"
    assert "fallen back to TCP" in check.detail and "UCX_TLS" in check.remedy


def test_a_link_that_cannot_be_made_is_a_fault_with_nixls_own_error(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "no-such-transport")
    check, rate = check_link(on_gpus=False)
    assert (check.state, rate) == ("fault", None)
    assert "NIXL_ERR" in check.detail


def test_a_sound_gpu_machine_passes(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)
    checks = gpu_checks(devices=8)
    assert {check.state for check in checks.values()} == {"ok"}
    assert checks["topology"].detail == "pairs by link: 4 PIX, 8 NODE, 16 SYS"


@pytest.mark.parametrize(
    ("machine", "spec", "name", "state"),
    [
        ({"driver": "570.86.10"}, {}, "driver", "fault"),
        ({"count": 4}, {"layouts": ("3P+5D",)}, "gpus", "fault"),
        ({}, {"device": "b200"}, "gpus", "warning"),
        ({"used_mib": 40000}, {}, "gpu memory", "warning"),
        ({"reads": "CNS"}, {}, "topology", "warning"),
    ],
)
def test_each_fault_is_found_alone_and_has_a_remedy(
    tmp_path, monkeypatch, machine, spec, name, state
):
    install_nvidia_smi(tmp_path, monkeypatch, **machine)
    [found] = [check for check in gpu_checks(**spec).values() if check.state != "ok"]
    assert (found.name, found.state) == (name, state)
    assert found.remedy


@pytest.mark.parametrize(("trtllm", "state"), [("1.3.0rc29", "ok"), ("1.1.0", "warning")])
def test_the_workers_python_is_asked_for_its_versions(tmp_path, monkeypatch, trtllm, state):
    for name, version in (("ai_dynamo", "1.6.1"), ("tensorrt_llm", trtllm)):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Version: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert check_worker_python(BACKENDS["trtllm"], None).state == state
    assert check_worker_python(BACKENDS["trtllm"], str(tmp_path / "missing")).state == "fault"


def test_the_link_is_timed_in_the_workers_own_python(tmp_path):
    """One that has our dependencies but, as in NVIDIA's image, not splitserve."""
    python = tmp_path / "their python"
    packages = Path(pytest.__file__).parents[1]  # without `site`, no editable install is seen
    python.write_text(
        f'#!/bin/sh\necho ran >> "$0.log"\n'
        f'PYTHONPATH="$PYTHONPATH:{packages}" exec "{sys.executable}" -S "$@"\n'
    )
    python.chmod(0o755)
    _, rate = check_link(on_gpus=False, python=str(python))
    assert rate.nixl_gb_per_s > 0
    assert (tmp_path / "their python.log").read_text() == "ran\nran\n"


def test_a_layout_with_more_workers_than_cores_is_a_fault():
    assert check_cores(Spec(layouts=("1A", "1000A"))).state == "fault"
    assert check_cores(Spec(layouts=("1000A",), oversubscribe=True)).state == "ok"


@pytest.mark.parametrize("flags", ["--etcd nonsense", "--backend trtllm", "--layout x"])
def test_a_bad_flag_is_bad_input_and_no_fault_of_the_machine(flags, capsys):
    assert main(["doctor", *flags.split()]) == 2
    output = capsys.readouterr()
    assert not output.out and flags.split()[-1] in output.err


def test_a_service_that_does_not_listen_is_a_fault():
    with socket.socket() as etcd:
        etcd.bind(("127.0.0.1", 0))
        spec = Spec(etcd=f"http://127.0.0.1:{etcd.getsockname()[1]}")
        check = check_network(spec)
        assert (check.state, "Connection refused" in check.detail) == ("fault", True)
        etcd.listen()
        assert check_network(spec).state == "ok"


@pytest.mark.parametrize(
    ("backend", "layout", "reason"),
    [
        ("trtllm", "1P+1D", "routable address"),
        ("trtllm", "8A", None),
        ("vllm", "1P+1Dtp2", None),
        ("vllm", "1Adep8", "rendezvous store"),
        ("sglang", "8A", "rendezvous store"),
    ],
)
def test_a_port_that_no_setting_closes_is_named(backend, layout, reason):
    check = check_ports(BACKENDS[backend], Spec(layouts=(layout,)))
    assert check.state == ("warning" if reason else "ok")
    assert (reason or "loopback") in check.detail


def test_virtual_memory_is_tested_only_where_the_engine_may_share_it(tmp_path):
    llama = {"model": "llama2-70b", "device": "h100"}
    v2 = {"kv_cache_config": {"use_kv_cache_manager_v2": True}}
    assert not has_virtual_kv(Spec(**llama))
    assert has_virtual_kv(Spec(**llama, engine=v2))
    assert not has_virtual_kv(Spec(**llama, engine=v2, layouts=("8A",)))
    (tmp_path / "config.json").write_text('{"architectures": ["SomethingNew"]}')
    assert has_virtual_kv(Spec(model=str(tmp_path), device="h100"))
    assert not has_virtual_kv(Spec(model=str(tmp_path), device="h100", backend="vllm"))


def test_a_descriptor_that_cannot_be_taken_is_a_warning_with_the_remedy(monkeypatch):
    taking = sharing._TAKE.replace("), 0, 0)", "), 999, 0)")  # one that the owner does not have
    monkeypatch.setattr(sharing, "_TAKE", taking)
    check = sharing.check_sharing()
    assert (check.state, "SYS_PTRACE" in check.remedy) == ("warning", True)


def test_the_ecc_mode_is_recorded(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)
    assert {gpu.ecc for gpu in read_gpus()} == {"Enabled"}
    assert "ECC is enabled" in gpu_checks()["gpu memory"].detail
