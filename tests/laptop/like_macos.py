"""Takes from a Python process what macOS lacks. It is installed as `sitecustomize`."""

import errno
import fcntl
import mmap
import os
import resource
import select
import socket
import sys
import traceback

import psutil  # on a Mac it asks the kernel in other ways, so its own reading of /proc is let be

_LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity memfd_create pidfd_open eventfd pipe2 fdatasync "
    "posix_fadvise posix_fallocate splice copy_file_range getxattr setxattr listxattr waitid "
    "O_PATH O_TMPFILE O_DIRECT O_NOATIME",
    socket: "TCP_QUICKACK TCP_CORK TCP_INFO TCP_KEEPIDLE TCP_USER_TIMEOUT SO_PEERCRED AF_NETLINK",
    select: "epoll",
    fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ",
    mmap: "MADV_HUGEPAGE MAP_POPULATE",
    resource: "prlimit",
}
for module, names in _LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)


def _refuse(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith(("/proc", "/sys")):
        if not any("psutil" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            raise FileNotFoundError(errno.ENOENT, "macOS has no such file", args[0])
    elif event == "ctypes.dlsym" and args[1] in ("prctl", "syscall"):
        raise AttributeError(f"macOS has no {args[1]}")
    elif event in ("socket.bind", "socket.connect") and args[1][:1] in ("\0", b"\0"):
        raise FileNotFoundError(errno.ENOENT, "macOS has no abstract sockets")
    elif event == "resource.setrlimit":
        kind, (soft, _) = args
        if kind == resource.RLIMIT_AS or soft == resource.RLIM_INFINITY:
            raise ValueError("current limit exceeds maximum limit")


sys.addaudithook(_refuse)
_interfaces, _get_limit, _set_limit = psutil.net_if_addrs, resource.getrlimit, resource.setrlimit
psutil.net_if_addrs = lambda: {f"{name}0": each for name, each in _interfaces().items()}
resource.getrlimit = lambda kind: (_get_limit(kind)[0], resource.RLIM_INFINITY)
resource.setrlimit = lambda kind, limits: _set_limit(kind, (limits[0], _get_limit(kind)[1]))

# Compiled libraries must go on knowing where they are, so only our own code is told otherwise.
sys.platform = "darwin"
import splitserve.host  # noqa: E402, F401

sys.platform = "linux"
