"""The one NIXL adapter: read blocks of another process's KV pool into ours."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from splitserve.engine.runner import KvMemory

# NIXL's Python wrapper fixes this at 0, with which the progress thread spins a whole core.
_PROGRESS_DELAY_US = 100_000
_LONGEST_POLL_S = 0.002


class PeerInfo(msgspec.Struct, frozen=True):
    """What another process needs in order to read our pool."""

    name: str
    metadata: bytes
    kv: KvMemory


class TransferFailed(Exception):
    """The read has ended, and the destination blocks may be partly written."""


class TransferStuck(TransferFailed):
    """The read is overdue and cannot be recalled: its bytes may yet land in the destination."""

    def __init__(self, handle: int) -> None:
        super().__init__("the read did not end in time")
        self.handle = handle


class KvAgent:
    """Every method may block, and may be called from any thread."""

    def __init__(self, kv: KvMemory) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        if kv.cuda_index is not None:
            # Otherwise UCX reads another GPU's memory directly only where NVLink joins the two.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
            # That cache is filled by hooks on CUDA 12's runtime. torch may bring another, and UCX
            # would then take the pool for host memory and refuse it.
            os.environ.setdefault("UCX_MEMTYPE_CACHE", "n")
        from nixl_cu12 import _bindings as nixl

        self.name = uuid.uuid4().hex  # a restarted worker is a new peer
        self._nixl = nixl
        self._kv = kv
        self._errors: tuple[type[Exception], ...] = tuple(
            kind
            for kind in vars(nixl).values()
            if isinstance(kind, type) and issubclass(kind, Exception)
        )
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(self.name, config)
        self._agent.createBackend("UCX", {})
        region = (kv.address, kv.num_blocks * kv.block_bytes, kv.cuda_index or 0, "")
        self._registered = nixl.nixlRegDList(self._segment(kv), [region])
        self._agent.registerMem(self._registered, [])
        self._peers: dict[str, KvMemory] = {}
        self._peers_lock = threading.Lock()

    def describe(self) -> PeerInfo:
        return PeerInfo(self.name, self._agent.getLocalMD(), self._kv)

    def add_peer(self, peer: PeerInfo) -> None:
        with self._peers_lock:
            if peer.name not in self._peers:
                try:
                    self._agent.loadRemoteMD(peer.metadata)
                except self._errors as error:
                    raise TransferFailed(f"cannot reach the peer: {error}") from error
                self._peers[peer.name] = peer.kv

    def remove_peer(self, name: str) -> None:
        """No read from it may be under way."""
        with self._peers_lock:
            if self._peers.pop(name, None) is not None:
                with contextlib.suppress(*self._errors):  # NIXL drops a dead peer by itself
                    self._agent.invalidateRemoteMD(name)

    def read(
        self,
        peer_name: str,
        local_blocks: Sequence[int],
        remote_blocks: Sequence[int],
        timeout_s: float,
    ) -> None:
        """Copy each remote block into the local block at the same index."""
        assert len(local_blocks) == len(remote_blocks)
        deadline = time.monotonic() + timeout_s
        if (remote := self._peers.get(peer_name)) is None:
            raise TransferFailed("the connection to the peer was dropped")
        try:
            handle = self._agent.createXferReq(
                self._nixl.NIXL_READ,
                self._descriptors(self._kv, local_blocks),
                self._descriptors(remote, remote_blocks),
                peer_name,
                b"",
                [],
            )
        except self._errors as error:
            raise TransferFailed(f"cannot start the read: {error}") from error
        pause_s = 0.00005
        try:
            status = self._agent.postXferReq(handle, b"")
            while status == self._nixl.NIXL_IN_PROG:
                if time.monotonic() > deadline:
                    raise TransferStuck(handle)
                time.sleep(pause_s)
                pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
                status = self._agent.getXferStatus(handle)
        except self._errors as error:
            self._release(handle)
            raise TransferFailed(f"the read broke off: {error}") from error
        self._release(handle)

    def has_ended(self, stuck: TransferStuck) -> bool:
        """Whether a stuck read has stopped writing. Ask no more once it has."""
        with contextlib.suppress(*self._errors):
            if self._agent.getXferStatus(stuck.handle) == self._nixl.NIXL_IN_PROG:
                return False
        self._release(stuck.handle)
        return True

    def close(self) -> None:
        for name in list(self._peers):
            self.remove_peer(name)
        self._agent.deregisterMem(self._registered, [])

    def _release(self, handle: int) -> None:
        with contextlib.suppress(*self._errors):
            self._agent.releaseXferReq(handle)

    def _segment(self, kv: KvMemory) -> Any:
        return self._nixl.DRAM_SEG if kv.cuda_index is None else self._nixl.VRAM_SEG

    def _descriptors(self, kv: KvMemory, blocks: Sequence[int]) -> Any:
        """One descriptor a block: address, length, device."""
        rows = np.empty((len(blocks), 3), np.uint64)
        rows[:, 0] = kv.address + np.asarray(blocks, np.uint64) * kv.block_bytes
        rows[:, 1:] = (kv.block_bytes, kv.cuda_index or 0)
        return self._nixl.nixlXferDList(self._segment(kv), rows)
