"""Run a command, and start it again whenever it freezes. If it ends by itself, so does this.

Neither a shell nor Docker restarts a process that is alive and does nothing, so written deployments
start theirs through this. The supervisor of `serve` judges its children by the same `Vitals`.
It imports only the standard library, so that it also runs in NVIDIA's images.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

POLL_S = 1.0
_ARGUMENTS = "SPLITSERVE_WATCHDOG_ARGUMENTS"
_MARK = "SPLITSERVE_WATCHED"


class Vitals:
    """Whether a process must be restarted. Loading may take any time, unless it is stopped."""

    def __init__(self, frozen_s: float, hung_s: float | None) -> None:
        """It may give no answer for `frozen_s`, and say that it makes no progress for `hung_s`."""
        self._frozen_s, self._hung_s = frozen_s, hung_s or frozen_s
        self._silent_s = self._unwell_s = 0.0
        self._has_been_well = False

    def fault(self, pid: int, is_well: bool | None, elapsed_s: float) -> str | None:
        """Takes the answer to one poll, which is None if there was none."""
        elapsed_s = min(elapsed_s, POLL_S)  # whoever asks may have been stopped too
        self._has_been_well |= bool(is_well)
        counts = not is_well and (self._has_been_well or is_stopped(pid))
        self._unwell_s = self._unwell_s + elapsed_s if counts else 0
        self._silent_s = self._silent_s + elapsed_s if counts and is_well is None else 0
        if self._silent_s >= self._frozen_s:
            return f"froze for {self._frozen_s:g} s"
        return f"hung for {self._hung_s:g} s" if self._unwell_s >= self._hung_s else None


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T"
    return False


def ask_dynamo(port: int) -> bool | None:
    """Whether the health route of Dynamo's runtime passes, or None if it does not answer."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=POLL_S)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return None


class _DynamoProbe:
    def __init__(self) -> None:
        self._port = int(os.environ.get("DYN_SYSTEM_PORT") or _free_port())
        self.environment = {"DYN_SYSTEM_PORT": str(self._port)}
        self.descriptors: list[int] = []

    def ask(self) -> bool | None:
        return ask_dynamo(self._port)


class _ControlProbe:
    """Our processes answer a `Poll` with a `Report`, as in `splitserve/runtime/child.py`."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._ours.settimeout(POLL_S)
        self._answer: bytes | None = None  # so far, of the one poll that may be open
        self.environment = {"SPLITSERVE_CONTROL_FD": str(self._theirs.fileno())}
        self.descriptors = [self._theirs.fileno()]

    def ask(self) -> bool | None:
        if self._answer is None:
            self._answer = b""
            self._ours.sendall(b"{}\n")
        try:
            while not self._answer.endswith(b"\n"):
                self._answer += self._ours.recv(2**16)
        except TimeoutError:
            return None
        worker: dict[str, Any] = json.loads(self._answer)["worker"] or {}
        self._answer = None
        return worker.get("state") != "stalled"


class _Watchdog:
    def __init__(self, command: list[str], frozen_s: float, hung_s: float | None) -> None:
        self._command, self._frozen_s, self._hung_s = command, frozen_s, hung_s
        self._is_stopping = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)

    def run(self) -> int:
        environment = os.environ | {_MARK: uuid.uuid4().hex}
        while True:
            probe = _DynamoProbe() if self._hung_s else _ControlProbe()
            child = subprocess.Popen(
                self._command, env=environment | probe.environment, pass_fds=probe.descriptors
            )
            if fault := self._watch(child, probe):
                print(f"watchdog: the process {fault}; restarting it", file=sys.stderr, flush=True)
                child.kill()
            elif self._is_stopping:
                child.terminate()
            code = child.wait()
            _kill_descendants(environment[_MARK])
            if not fault or self._is_stopping:
                return code if code >= 0 else 128 - code
            environment["SPLITSERVE_RESTARTED"] = "1"

    def _watch(
        self, child: "subprocess.Popen[bytes]", probe: _DynamoProbe | _ControlProbe
    ) -> str | None:
        """Until it has a fault, has ended, or is to stop."""
        vitals, fault = Vitals(self._frozen_s, self._hung_s), None
        while not (fault or self._is_stopping or child.poll() is not None):
            began = time.monotonic()
            is_well = probe.ask()
            while time.monotonic() < began + POLL_S and not self._is_stopping:
                time.sleep(0.1)
            fault = vitals.fault(child.pid, is_well, time.monotonic() - began)
        return fault

    def _stop(self, number: int, frame: object) -> None:
        self._is_stopping = True


def _kill_descendants(mark: str) -> None:
    """An engine's own processes would keep its GPUs and ports."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in Path("/proc", pid, "environ").read_bytes():
                os.kill(int(pid), signal.SIGKILL)


def _free_port() -> int:
    """Dynamo takes none above 32767, where the kernel's own choices begin."""
    while True:
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port := random.randrange(20_000, 2**15)))
            return port


def main() -> int:
    if _ARGUMENTS not in os.environ:  # so that `ps` and `pkill` find the command once, not twice
        os.environ[_ARGUMENTS] = json.dumps(sys.argv[1:])
        os.execv(sys.executable, [sys.executable, "-I", "-S", __file__])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frozen-s", type=float, required=True)
    parser.add_argument("--hung-s", type=float, help="given for NVIDIA's workers, and only them")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args(json.loads(os.environ.pop(_ARGUMENTS)))
    try:
        return _Watchdog(args.command, args.frozen_s, args.hung_s).run()
    except OSError as error:
        sys.exit(f"cannot run {args.command[0]}: {error.strerror}")


if __name__ == "__main__":
    sys.exit(main())
