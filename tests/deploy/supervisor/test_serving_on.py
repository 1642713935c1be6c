"""One `serve`, which must go on through a resplit, a deleted state folder and its own stopping."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

from deploy.supervisor.control import ask_supervisor
from deploy.supervisor.state_folder import StateFolder
from deploy.supervisor.worker_ports import open_addresses
from harness.cli.main import main
from tests.deploy.endpoint import tokens, until

MODEL = "prod"
PLANNED = "--model llama3.1-8b --device h100 --devices 2 --backend emulated"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serving-on")


def write_workload(folder):
    path = folder / "lengths.csv"
    rows = (f"{3000 + 10 * n},{20 + n}\n" for n in range(50))
    path.write_text("input_length,output_length\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def server(folder):
    workload = write_workload(folder)
    command = [Path(sys.executable).with_name("splitserve"), "serve", *PLANNED.split()]
    command += ["--layout", "2A", "--workload", workload, "--served-model-name", MODEL]
    command += ["--port", "0", "--json", "--state-dir", folder / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.status = json.loads(b"".join(takewhile(b"}\n".__ne__, process.stdout)) + b"}")
            workload.unlink()
            yield process
        finally:
            process.kill()


def test_serve_and_resplit_have_the_settings_that_plan_gives(server, folder, tmp_path, capsys):
    state = ["--state-dir", str(folder / "state")]
    assert main(["resplit", "--layout", "1P+1D", "--json", *state]) == 0
    served = {"2A": server.status, "1P+1D": json.loads(capsys.readouterr().out)}
    workload = ["--workload", str(write_workload(tmp_path))]
    for layout, status in served.items():
        assert main(["plan", *PLANNED.split(), *workload, "--layout", layout, "--json"]) == 0
        [row] = json.loads(capsys.readouterr().out)["layouts"]
        assert status["groups"] == row["groups"]
        running = [worker["blocks_total"] for worker in status["workers"]]
        groups = row["groups"]
        assert running == [
            g["engine"]["num_blocks"] for g in groups for _ in range(g["pool"]["count"])
        ]


def test_the_endpoint_gives_the_status_that_the_supervisor_gives(server, folder, capsys):
    assert len(tokens(server.status["url"], MODEL, [5] * 100, 5)) == 5
    until(
        lambda: not any(w.in_flight or w.leases for w in ask_supervisor(folder / "state").workers)
    )
    statuses = []
    for source in (["--state-dir", str(folder / "state")], ["--url", f"{server.status['url']}/v1"]):
        assert main(["status", "--json", *source]) == 0
        statuses.append(json.loads(capsys.readouterr().out))
        assert main(["status", *source]) == 0
        assert "1 completed" in capsys.readouterr().out

    def shown(status):
        keys = ("role", "state", "blocks_total", "blocks_free", "kv_bytes_received", "leases")
        workers = {w["instance_id"]: [w[key] for key in keys] for w in status["workers"]}
        counts = [status["router"][key] for key in ("completed", "decode_workers", "refusals")]
        return status["model"], status["url"], status["ready"], workers, counts

    assert shown(statuses[0]) == shown(statuses[1])


def test_service_outlives_its_state_folder_which_comes_back(server, folder):
    shutil.rmtree(folder / "state")
    until((folder / "state" / "control.sock").exists, 10)
    worker = ask_supervisor(folder / "state").workers[-1]
    psutil.Process(worker.pid).kill()  # its successor needs discovery, its settings and a log
    until(lambda: ask_supervisor(folder / "state").workers[-1].restarts > worker.restarts)
    until(lambda: ask_supervisor(folder / "state").ready)
    assert len(tokens(server.status["url"], MODEL, [5] * 10, 5)) == 5


def test_only_its_owner_can_read_what_it_keeps(server, folder):
    worker = psutil.Process(ask_supervisor(folder / "state").workers[0].pid)
    kept = [folder / "state", *(folder / "state").rglob("*"), Path(worker.environ()["DYN_FILE_KV"])]
    assert {"control.sock", "decode-0.log"} <= {path.name for path in kept}
    assert [path for path in kept if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(("name", "mode"), [(".lock", 0o700), ("notes.txt", 0o755)])
def test_an_open_state_folder_is_closed_unless_it_has_other_uses(tmp_path, name, mode):
    tmp_path.chmod(0o755)
    (tmp_path / name).touch()
    with StateFolder(tmp_path):
        modes = [path.stat().st_mode & 0o777 for path in (tmp_path, tmp_path / "logs")]
    assert modes == [mode, 0o700]


def test_children_can_log_without_end_while_the_supervisor_is_stopped(server, folder):
    [frontend] = [p for p in ask_supervisor(folder / "state").processes if p.name == "frontend"]
    server.send_signal(signal.SIGSTOP)
    try:
        with open(f"/proc/{frontend.pid}/fd/1", "wb") as its_output:
            subprocess.run(["seq", "300000"], stdout=its_output, timeout=30)  # eight pipes full
        assert len(tokens(server.status["url"], MODEL, [5] * 10, 5)) == 5
    finally:
        server.send_signal(signal.SIGCONT)


def test_a_port_beyond_loopback_is_found_and_the_deployment_has_none(server):
    assert open_addresses(server.pid) == []
    with socket.create_server(("0.0.0.0", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"0.0.0.0:{port}" in open_addresses(psutil.Process().pid)
