"""Listening sockets, and free ports for our processes."""

import contextlib
import errno
import random
import socket

import psutil

from splitserve.errors import BadInput, RunFailed


def listen(host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    """The kernel spreads a shared port's connections over the processes that listen on it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=is_shared)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BadInput(
                f"port {port} on {host} is already in use: stop what holds it, or pass --port"
            ) from error
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise BadInput(f"cannot listen on {host}, port {port}: {reason}") from error


def reserve_port() -> socket.socket:
    """Holds a free loopback port. A server that sets SO_REUSEADDR, as Dynamo's do, can take it."""
    placeholder = socket.socket()
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", 0))
    return placeholder


def reserve_system_port() -> socket.socket:
    """The same for DYN_SYSTEM_PORT, which must be below 32768, where the kernel's choices begin."""
    placeholder = socket.socket()
    for port in random.sample(range(20_000, 2**15), 1000):
        try:
            placeholder.bind(("127.0.0.1", port))
        except OSError:
            continue
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # now that it is ours
        return placeholder
    placeholder.close()
    raise RunFailed("no loopback port from 20000 to 32767 is free for a worker's health checks")


def send_without_delay() -> None:
    """Set TCP_NODELAY on this process's sockets, and so on the connections that they accept next.

    Dynamo's servers of HTTP and of requests lack it, and would hold a write back for up to 40 ms.
    """
    for each in psutil.Process().net_connections("tcp"):
        # It may have been closed since.
        with contextlib.suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as copy:
            copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
