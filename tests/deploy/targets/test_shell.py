"""The launcher, really run."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from harness.cli.main import main
from splitserve.config.deployment import Network
from splitserve.runtime.api_key import KEY_FILE_VARIABLE, KEY_VARIABLE
from tests.deploy.deployments import AWKWARD, deployment_of
from tests.deploy.endpoint import Refused, models, stream, tokens, until
from tests.deploy.nvidia import install_nvidia_smi, needs_ai_dynamo, write_python
from tests.deploy.targets.written import ENGINES, two_free_ports, written


@pytest.fixture
def launch(tmp_path):
    """Starts a folder's launcher from somewhere else, with its output in `output`."""
    started = []

    def start(folder, **environment):
        with (tmp_path / "output").open("wb") as output:
            command, environment = [folder / "launch.sh"], os.environ | environment
            process = psutil.Popen(command, cwd="/", env=environment, stdout=output, stderr=output)
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.wait()


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def is_sleep(process):
    """The launcher's own, which comes and goes."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() in ("sleep", "bash")
    return True


def test_a_rehearsal_checks_keys_restarts_a_frozen_worker_and_drains(tmp_path, launch, monkeypatch):
    port, key = two_free_ports(), "a 'secret' key"
    monkeypatch.setenv("HF_TOKEN", key)
    # To us a name is not loopback, so this needs a key; the resolver reads it as 127.0.0.1.
    flags = f"--model llama2-70b --device b200 --backend emulated --host 127.1 --port {port}"
    command = [
        "deploy",
        *flags.split(),
        "--frontends",
        "2",
        "--layout",
        "1p1d",
        "--workload",
        "100:20",
    ]
    assert main([*command, "--target", "shell", "--out", str(tmp_path / "written")]) == 0
    folder = (tmp_path / "written").rename(tmp_path / AWKWARD)
    assert not any(key.encode() in path.read_bytes() for path in folder.rglob("*.*"))
    assert launch(folder, **{KEY_VARIABLE: ""}).wait(30) == 1
    assert KEY_VARIABLE in (tmp_path / "output").read_text()

    (tmp_path / "keys").write_text(f"# two tenants\nanother tenant\n{key}\n")
    launcher = launch(folder, **{KEY_FILE_VARIABLE: str(tmp_path / "keys").lstrip("/")})  # relative
    url = f"http://127.0.0.1:{port}"
    until(lambda: all(models(url, key) == ["llama2-70b"] for _ in range(30)))  # by both frontends
    children = [each for each in launcher.children(recursive=True) if not is_sleep(each)]
    pids = {child.pid for child in children}
    listening = [each for each in psutil.net_connections() if each.pid in pids and not each.raddr]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    with pytest.raises(Refused, match="401"):
        tokens(url, "llama2-70b", [7] * 50, 5, "another key")
    [frozen] = [child for child in children if "decode" in child.cmdline()]
    frozen.suspend()
    until(lambda: have_ended([frozen]), 30)
    children += launcher.children(recursive=True)
    under_way = stream(url, "llama2-70b", [7] * 50, 30, key)
    launcher.send_signal(signal.SIGTERM)
    assert len(list(under_way)) == 30
    assert launcher.wait(60) == 0
    until(lambda: have_ended(children), 10)


def test_a_launcher_that_gives_the_key_to_a_proxy_alone_serves_nothing(tmp_path, launch):
    """Those of the first release do."""
    port = two_free_ports()
    flags = f"--model llama3.1-8b --device h100 --backend emulated --host 127.1 --port {port}"
    command = ["deploy", *flags.split(), "--layout", "1A", "--workload", "100:20"]
    assert main([*command, "--target", "shell", "--out", str(tmp_path / "out")]) == 0
    script = tmp_path / "out" / "launch.sh"
    [frontend] = re.findall("start frontend .*", script.read_text())
    proxy = f'start proxy "$python" -P -m deploy.proxy 127.1 {port} {port + 1}'
    script.write_text(
        script.read_text().replace(frontend, f"{proxy}\n{frontend} --port {port + 1}")
    )
    assert launch(script.parent, **{KEY_VARIABLE: "the key"}).wait(60) == 1
    assert not {port, port + 1} & {each.laddr.port for each in psutil.net_connections("tcp")}


def test_embedded_workers_get_a_core_each_and_end_with_a_killed_launcher(
    tmp_path, launch, tiny_model
):
    model = shutil.copytree(tiny_model, tmp_path / AWKWARD)
    port = two_free_ports()
    flags = ["--model", str(model), "--layout", "1P+1D", "--oversubscribe", "--port", str(port)]
    assert main(["deploy", *flags, "--target", "shell", "--out", str(tmp_path / "out")]) == 0
    launcher, url = launch(tmp_path / "out", **{KEY_VARIABLE: "key"}), f"http://127.0.0.1:{port}"
    assert until(lambda: models(url, "key")) == [str(model)]
    assert len(tokens(url, str(model), [7] * 50, 10, "key")) == 10
    with pytest.raises(Refused, match="401"):  # on loopback too
        tokens(url, str(model), [7] * 50, 10)
    children = launcher.children(recursive=True)
    cores = []
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):  # the launcher's `sleep`
            if {"prefill", "decode"} & {*child.cmdline()}:
                cores.append(child.cpu_affinity())
    mine = sorted(os.sched_getaffinity(0))
    assert sorted(cores) == sorted([core] for core in (mine * 2)[:2])
    launcher.kill()
    until(lambda: have_ended(children), 30)


@needs_ai_dynamo
def test_nvidias_worker_gets_its_gpus_and_its_failure_stops_the_rest(
    tmp_path, launch, monkeypatch, tiny_model
):
    install_nvidia_smi(tmp_path, monkeypatch, link=lambda a, b: "NV4" if a % 4 == b % 4 else "SYS")
    (tmp_path / AWKWARD).mkdir()
    deployment = deployment_of(
        "1Atp2",
        engine={"extra": {"fail_with": "CUDA out of memory"}},
        model=AWKWARD,
        checkpoint=str(tiny_model),
        weights="bf16",
        network=Network(port=two_free_ports()),
        worker_python=write_python(tmp_path / AWKWARD, "mocker_python"),
    )
    assert launch(written(deployment, "shell", tmp_path / "out")).wait(60) == 1
    output = (tmp_path / "output").read_text()
    assert f"[aggregated-0] {AWKWARD} on GPUs 0,4\n" in output
    assert "[aggregated-0] RuntimeError: CUDA out of memory" in output
    assert "aggregated-0 has ended" in output


@pytest.mark.skipif(shutil.which("shellcheck") is None, reason="shellcheck is not installed")
@pytest.mark.parametrize("engine", ENGINES)
def test_shellcheck_finds_nothing(tmp_path, engine):
    deployment = deployment_of(
        "2P+3Dtp2",
        backend=engine,
        model=AWKWARD,
        worker_python=f"/{AWKWARD}",
        network=Network(host="0.0.0.0"),
    )
    script = written(deployment, "shell", tmp_path) / "launch.sh"
    done = subprocess.run(["shellcheck", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_replicas_that_the_machine_cannot_hold_start_nothing(tmp_path, launch, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, count=8)
    assert (
        launch(written(deployment_of("3P+5D", replicas=2), "shell", tmp_path / "out")).wait(30) == 1
    )
    assert (tmp_path / "output").read_text() == "6P+10D needs 16 devices, and this machine has 8\n"


def test_weights_of_another_precision_than_the_plans_start_nothing(
    tmp_path, launch, monkeypatch, tiny_model
):
    install_nvidia_smi(tmp_path, monkeypatch)
    deployment = deployment_of("1A", checkpoint=str(tiny_model), weights="nvfp4")
    assert launch(written(deployment, "shell", tmp_path / "out")).wait(30) == 1
    [line] = (tmp_path / "output").read_text().splitlines()
    assert "holds bf16 weights, but the settings are for nvfp4" in line


def test_a_worker_gets_the_users_settings_but_not_the_key_or_slurms(
    tmp_path, launch, monkeypatch, tiny_model
):
    install_nvidia_smi(tmp_path, monkeypatch)
    worker = tmp_path / "python"
    worker.write_text(
        f"#!/bin/sh\nenv | grep -E '^(UCX|PMIX|SLURM|CUDA|SPLITSERVE)_' > {tmp_path}/env\n"
        f'echo "model=$4" >> {tmp_path}/env\n'
    )
    worker.chmod(0o755)
    network = Network(port=two_free_ports())
    deployment = deployment_of(
        "1A", checkpoint=str(tiny_model), weights="bf16", worker_python=str(worker), network=network
    )
    passed = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "off", "PMIX_HOSTNAME": "short"}
    withheld = {KEY_VARIABLE: "the key", "SLURM_NTASKS": "8", "PMIX_RANK": "0"}
    assert (
        launch(written(deployment, "shell", tmp_path / "out"), **passed, **withheld).wait(60) == 1
    )
    lines = (tmp_path / "env").read_text().splitlines()
    found = dict(line.partition("=")[::2] for line in lines)
    assert (passed | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).items() <= found.items()
    assert not withheld.keys() & found.keys()
    assert found["model"] == str(tiny_model)  # as the download step printed it
