"""`serve`, `status` and `resplit`, as a user runs them."""

import asyncio
import contextlib
import itertools
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.serving.client import Completion, complete
from tests.serving.cluster import until

SPLITSERVE = Path(sys.executable).with_name("splitserve")


def splitserve(*arguments):
    return subprocess.run([SPLITSERVE, *arguments], capture_output=True, text=True, timeout=90)


@contextlib.contextmanager
def serving(model, folder, layout="1P+1D"):
    """Started from a folder whose modules have the names of ours."""
    for name in ("router", "decode", "prefill"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    flags = ["--model", model, "--layout", layout, "--oversubscribe", "--port", "0", "--json"]
    command = [SPLITSERVE, "serve", *flags, "--state-dir", state_dir_in(folder)]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        try:
            yield run
        finally:
            run.kill()


def state_dir_in(folder):
    return folder / ("a 'state' folder " + "longer than a socket path may be " * 4)


def ready(server):
    return json.loads(b"".join(itertools.takewhile(b"}\n".__ne__, server.stdout)) + b"}")


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while alive := [each for each in processes if is_alive(each)]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_no_signal_leaves_a_process_and_the_gentle_ones_drain(tiny_model, tmp_path, number):
    with serving(tiny_model, tmp_path) as server:
        status, completion = ready(server), Completion()
        family = psutil.Process(server.pid).children(recursive=True)
        assert len(family) >= 4
        if number == signal.SIGKILL:
            psutil.Process(status["workers"][0]["pid"]).suspend()  # it cannot leave by itself
            server.kill()
        else:
            request = complete(status["url"], str(tiny_model), [5], 3000, into=completion)
            task = asyncio.create_task(request)
            await until(lambda: completion.ids)
            server.send_signal(number)
            assert len((await task).ids) == 3000
            assert server.wait(30) == 0
        assert_gone(family)
        assert b"Traceback" not in server.stderr.read()
    after = splitserve("status", "--state-dir", state_dir_in(tmp_path))
    assert after.returncode == 1 and "no deployment is running" in after.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process(tiny_model, tmp_path, number):
    with serving(tiny_model, tmp_path) as server:
        while len(family := psutil.Process(server.pid).children(recursive=True)) < 5:
            assert server.poll() is None
            time.sleep(0.01)
        server.send_signal(number)
        assert_gone(family)
        assert b"Traceback" not in server.stderr.read()


def test_status_watch_and_resplit(tiny_model, tmp_path):
    where = ("--state-dir", state_dir_in(tmp_path))
    with serving(tiny_model, tmp_path, "1A") as server:
        ready(server)
        second = splitserve("serve", "--model", tiny_model, "--layout", "1A", "--port", "0", *where)
        assert second.returncode == 2 and "already running" in second.stderr
        assert splitserve("resplit", "--layout", "1D", *where).returncode == 2
        assert "prefill-0" in splitserve("resplit", "--layout", "1p1a", *where).stdout
        status = json.loads(splitserve("status", "--json", *where).stdout)
        assert (status["format"], status["layout"]) == (1, "1P+1A")
        assert [worker["role"] for worker in status["workers"]] == ["prefill", "aggregated"]
        for worker in status["workers"]:
            assert worker["blocks_free"] == worker["blocks_total"] > 0
            assert worker["in_flight"] == worker["leases"] == worker["kv_bytes_received"] == 0
        watching = [SPLITSERVE, "status", "--watch", "--json", *where]
        with subprocess.Popen(watching, stdout=subprocess.PIPE) as watch:
            assert all(json.loads(watch.stdout.readline())["ready"] for _ in range(2))
            watch.terminate()
        assert watch.returncode == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "BUSY"], "already in use"),
        (["--model", "nonesuch"], "unknown model 'nonesuch'"),
        (["--layout", "300P+500D"], "needs 800 devices"),
        (["--layout", "2D"], "no prefill workers"),
        (["--layout", "1P+1A", "--router", "dynamo", "--oversubscribe"], "needs our router"),
        (["--host", "0.0.0.0"], "SPLITSERVE_API_KEY"),
        (["--backend", "trtllm"], "needs GPUs"),
        (["--only", "decode"], "--etcd"),
    ],
)
def test_bad_input_gets_one_clear_message(tiny_model, tmp_path, monkeypatch, flags, cause):
    monkeypatch.delenv("SPLITSERVE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [str(busy.getsockname()[1]) if flag == "BUSY" else flag for flag in flags]
        done = splitserve("serve", "--model", tiny_model, "--state-dir", tmp_path, *flags)
    [message] = [line for line in done.stderr.splitlines() if line.startswith("splitserve: ")]
    assert done.returncode == 2 and cause in message and "Traceback" not in done.stderr


def test_help_and_the_router_load_nothing_heavy():
    script = (
        "import sys, harness.cli.serve, harness.cli.status, router.service, "
        "router.http.service; print({'torch', 'numba', 'nixl_cu12', 'scipy'} & {*sys.modules})"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert loaded.stdout.strip() == "set()", loaded.stderr
