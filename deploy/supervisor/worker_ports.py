"""The side channels of NVIDIA's workers: free ports for them, and which ones they opened."""

import contextlib
import random
import socket
from collections.abc import Collection

import psutil

from splitserve.errors import RunFailed
from splitserve.runtime.dynamo_settings import is_loopback

# Below those of the health checks, and below those that the kernel hands out.
_CHOICES = range(10_000, 19_900)


def free_ports(count: int, taken: Collection[range]) -> range:
    """`taken` are other workers' ports, on which they may not be listening yet."""
    for first in random.sample(_CHOICES, 200):
        ports = range(first, first + count)
        if all(_is_free(port) and not any(port in other for other in taken) for port in ports):
            return ports
    raise RunFailed(f"no {count} ports in a row are free from {_CHOICES[0]} to {_CHOICES[-1]}")


def open_addresses(pid: int) -> list[str]:
    """Where this process and its descendants listen beyond loopback."""
    found = set()
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                found |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    return [
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        for host, port in sorted(found)
        if not is_loopback(host.removeprefix("::ffff:"))
    ]


def _is_free(port: int) -> bool:
    with socket.socket() as placeholder:
        try:
            placeholder.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
