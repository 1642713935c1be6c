"""Whether one worker may take a file descriptor from another, as UCX does with virtual memory."""

import subprocess
import sys

from deploy.doctor.findings import Check

_WAIT = "import sys; sys.stdin.read()"
_TAKE = """
import ctypes, os, sys
try:
    if ctypes.CDLL(None, use_errno=True).syscall(438, os.pidfd_open(int(sys.argv[1])), 0, 0) < 0:
        sys.exit(os.strerror(ctypes.get_errno()))
except OSError as error:
    sys.exit(error.strerror)
"""  # 438 is pidfd_getfd, on x86-64 and Arm alike
SHARING_REMEDY = (
    "Use Linux 5.6 or later and let the workers trace one another: kernel.yama.ptrace_scope 0, or "
    "in Docker `--cap-add SYS_PTRACE` and one PID namespace. Or pass "
    "--engine kv_cache_config.use_kv_cache_manager_v2=false, if the model allows."
)


def check_sharing() -> Check:
    """Between two siblings, as workers are: a parent may do more to its child."""
    python = [sys.executable, "-I", "-S", "-c"]
    with subprocess.Popen([*python, _WAIT], stdin=subprocess.PIPE) as owner:
        taker = subprocess.run([*python, _TAKE, str(owner.pid)], capture_output=True, text=True)
    if taker.returncode == 0:
        return Check("kv sharing", "ok", "one process can take another's file descriptor")
    detail = (
        f"pidfd_getfd between two processes fails ({taker.stderr.strip()}), so without an NVLink "
        "fabric this model's KV would move at under 1 GB/s"
    )
    return Check("kv sharing", "warning", detail, SHARING_REMEDY)
