"""One side of the doctor's timed read: `python -m deploy.doctor.probe SIDE MEMORY FOLDER`.

The side is `own` or `read`, and the memory `host`, `gpu` or `virtual`.
"""

import contextlib
import importlib
import importlib.util
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from deploy.doctor.findings import LinkRate
from deploy.doctor.virtual_memory import VirtualMemory
from splitserve.engine.runner import KvMemory
from splitserve.files import write_atomically, write_json
from splitserve.runtime.transfer import KvAgent, PeerInfo

_BLOCK_BYTES = 1 << 20
_NUM_BLOCKS = {False: 64, True: 512}  # by whether the memory is a GPU's
_REPEATS = 5
_READ_TIMEOUT_S = 20
_FILL = 0x5A
_TCP_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's `struct tcp_info`


class _Pool:
    """Blocks in host memory, or in the memory of the GPU with this CUDA index."""

    def __init__(self, fill: int, cuda_index: int | None, is_virtual: bool = False) -> None:
        num_blocks = _NUM_BLOCKS[cuda_index is not None]
        self.data: Any
        if cuda_index is None:
            self.data = np.full(num_blocks * _BLOCK_BYTES, fill, np.uint8)
            address = self.data.ctypes.data
        else:
            import torch

            shape = (num_blocks * _BLOCK_BYTES,)
            self.data = torch.full(shape, fill, dtype=torch.uint8, device=f"cuda:{cuda_index}")
            if is_virtual:
                self.data = torch.as_tensor(
                    VirtualMemory(shape[0], cuda_index), device=self.data.device
                )
                self.data.fill_(fill)
            address = self.data.data_ptr()
        self.kv = KvMemory(address, num_blocks, _BLOCK_BYTES, "uint8", cuda_index)
        self._finish()

    def copy_from(self, other: "_Pool") -> None:
        self.data[:] = other.data
        self._finish()

    def _finish(self) -> None:
        if self.kv.cuda_index is not None:
            import torch

            torch.cuda.synchronize(self.kv.cuda_index)


def _own(folder: Path, num_gpus: int, is_virtual: bool) -> None:
    pool = _Pool(_FILL, 0 if num_gpus else None, is_virtual)
    agent = KvAgent(pool.kv)
    write_atomically(folder / "peer", msgspec.msgpack.encode(agent.describe()))
    threading.Event().wait()


def _read(folder: Path, num_gpus: int, is_virtual: bool) -> None:
    pool = _Pool(0, 0 if num_gpus else None, is_virtual)
    plain_source = _Pool(_FILL, num_gpus - 1 if num_gpus else None)
    agent = KvAgent(pool.kv)
    while not (folder / "peer").exists():
        time.sleep(0.01)
    peer = msgspec.msgpack.decode((folder / "peer").read_bytes(), type=PeerInfo)
    agent.add_peer(peer)
    blocks = range(pool.kv.num_blocks)
    num_bytes = len(blocks) * _BLOCK_BYTES

    def read() -> None:
        agent.read(peer.name, blocks, blocks, _READ_TIMEOUT_S)

    read()
    if not (pool.data == _FILL).all():
        sys.exit("the bytes that arrived are not those that were sent")
    # In turns and at their best, so that other work on the machine slows neither unfairly.
    times = [(_timed(read), _timed(lambda: pool.copy_from(plain_source))) for _ in range(_REPEATS)]
    nixl_s, copy_s = map(min, zip(*times, strict=True))
    rate = LinkRate(
        memory="gpu" if num_gpus else "host",
        is_virtual=is_virtual,
        num_bytes=num_bytes,
        nixl_gb_per_s=round(num_bytes / nixl_s / 1e9, 2),
        copy_gb_per_s=round(num_bytes / copy_s / 1e9, 2),
        over_tcp=_tcp_bytes_received() >= num_bytes,
    )
    write_json(folder / "rate.json", rate)


def _timed(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _tcp_bytes_received() -> int:
    """By the kernel's count, over every socket of this process."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += _TCP_BYTES_RECEIVED.unpack_from(info)[0]
    return total


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    side, memory, folder = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if importlib.util.find_spec("nixl_cu13"):  # the same API, as NVIDIA's image has it
        sys.modules["nixl_cu12"] = importlib.import_module("nixl_cu13")
    num_gpus = 0
    if memory != "host":
        import torch

        num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    (_own if side == "own" else _read)(Path(folder), num_gpus, memory == "virtual" and num_gpus > 0)
    os._exit(0)


if __name__ == "__main__":
    main()
