"""Leave no process behind, even after `kill -9` of the supervisor.

Every child carries a mark in its environment, which its own children inherit. Run as a script,
this waits for the supervisor's end of a pipe to close, kills whatever has the mark, and removes
the run's folder. It imports only the standard library, so that it is small and quick.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

MARK = "SPLITSERVE_CHILD"


def kill_marked(prefix: str) -> int:
    """Kill each process whose mark starts so, and return how many there were."""
    wanted, count = f"\0{MARK}={prefix}".encode(), 0
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb") as environment:
            if wanted in b"\0" + environment.read():
                os.killpg(os.getpgid(int(name)), signal.SIGKILL)
                count += 1
    return count


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    for _ in range(200):
        if not kill_marked(sys.argv[1]):
            break
        time.sleep(0.05)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
