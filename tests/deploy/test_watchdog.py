"""The rule by which a process counts as frozen, and the watchdog around stand-in processes."""

import os
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from deploy import processes, watchdog
from deploy.watchdog import Vitals
from tests.deploy.deployments import deployment_of, planned
from tests.deploy.endpoint import until

# Each starts a descendant, says who it is, and is well for as long as the file `well` is there.
_START = """
import os, subprocess, sys
engine = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("well", "w").close()
def announce():
    print(os.getpid(), engine.pid, "SPLITSERVE_RESTARTED" in os.environ, flush=True)
"""
_OURS = """
import msgspec, socket
from splitserve.config.layout import Role
from splitserve.runtime.child import CONTROL_FD
from splitserve.runtime.messages import Poll, Report, WorkerStatus
control = socket.socket(fileno=int(os.environ[CONTROL_FD]))
for count, line in enumerate(control.makefile("rb")):
    msgspec.json.decode(line, type=Poll)
    state = "ready" if os.path.exists("well") else "stalled"
    report = Report(ready=True, worker=WorkerStatus(role=Role.DECODE, pid=0, state=state))
    control.sendall(msgspec.json.encode(report) + b"\\n")
    count or announce()
"""
_NVIDIAS = """
import http.server
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists("well") else 503)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", int(os.environ["DYN_SYSTEM_PORT"])), Health)
server.handle_request()
announce()
server.serve_forever()
"""


def first_fault(answers):
    vitals = Vitals(frozen_s=8, hung_s=120)
    faults = (vitals.fault(os.getpid(), answer, 1.0) for answer in answers)
    return next(((second, fault) for second, fault in enumerate(faults) if fault), None)


def test_loading_may_take_any_time():
    assert first_fault([None] * 1000 + [False] * 1000 + [True]) is None


def test_a_busy_worker_that_sends_a_token_now_and_then_is_left_alone():
    assert first_fault(([True] + [False] * 119) * 10) is None


def test_silence_is_borne_for_less_time_than_a_failed_canary():
    assert first_fault([True] + [None] * 200) == (8, "froze for 8 s")
    assert first_fault([True] + [False, None] * 100) == (120, "hung for 120 s")


def test_a_pause_of_the_watcher_itself_counts_as_one_poll():
    vitals = Vitals(frozen_s=8, hung_s=None)
    assert not any(vitals.fault(os.getpid(), answer, 3600) for answer in (True, None, None))


def test_an_engine_with_a_long_context_has_time_for_its_longest_prompt():
    def hung_s(deployment):
        return processes.pools(deployment, ".")[0].hung_s

    long = deployment_of("1A", engine={"max_seq_len": 409_600 * 5})
    assert hung_s(planned(deployment_of("1A"))) == hung_s(deployment_of("1A")) == 120
    assert hung_s(planned(long)) == 4 * 50  # 4,096 tokens take 0.1 s
    assert hung_s(long) > 3600
    assert hung_s(replace(long, backend="emulated")) is None


@pytest.mark.parametrize(("is_benchmark", "canary"), [(False, "true"), (True, "false")])
@pytest.mark.parametrize("backend", ["trtllm", "vllm", "sglang"])
def test_the_canary_is_on_except_in_a_benchmark(backend, is_benchmark, canary):
    deployment = deployment_of("1P+1D", backend=backend, benchmark=is_benchmark)
    for worker in processes.workers(deployment, ".") + processes.pools(deployment, "."):
        assert (worker.defaults | worker.environment)["DYN_HEALTH_CHECK_ENABLED"] == canary


@pytest.mark.parametrize(
    ("program", "options"), [(_OURS, []), (_NVIDIAS, ["--hung-s=1"])], ids=["ours", "nvidias"]
)
def test_a_process_that_makes_no_progress_is_replaced_with_its_descendants(
    tmp_path, program, options
):
    command = [sys.executable, watchdog.__file__, "--frozen-s=1", *options]
    command += [sys.executable, "-c", _START + program]
    with psutil.Popen(command, cwd=tmp_path, stdout=-1, text=True) as running:
        try:
            *first, was_restarted = running.stdout.readline().split()
            assert was_restarted == "False" and "-c" not in running.cmdline()
            (tmp_path / "well").unlink()
            *second, was_restarted = running.stdout.readline().split()
            assert was_restarted == "True"
        finally:
            running.terminate()
        assert running.wait(10) == 128 + signal.SIGTERM  # as its command ended
    until(lambda: not any(map(_is_running, first + second)), 10)


def _is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
