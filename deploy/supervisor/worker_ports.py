"""Free ports for the side channels of NVIDIA's workers, which count up from a first one."""

import random
import socket
from collections.abc import Collection

from splitserve.errors import RunFailed

# Below those of the health checks, and below those that the kernel hands out.
_CHOICES = range(10_000, 19_900)


def free_ports(count: int, taken: Collection[range]) -> range:
    """`taken` are other workers' ports, on which they may not be listening yet."""
    for first in random.sample(_CHOICES, 200):
        ports = range(first, first + count)
        if all(_is_free(port) and not any(port in other for other in taken) for port in ports):
            return ports
    raise RunFailed(f"no {count} ports in a row are free from {_CHOICES[0]} to {_CHOICES[-1]}")


def _is_free(port: int) -> bool:
    with socket.socket() as placeholder:
        try:
            placeholder.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
