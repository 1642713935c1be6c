"""Faults for real workers, switched on by files. Python loads this if it is on PYTHONPATH.

`hold-POINT` stops workers at a point for as long as the file exists, and each one that is held
there leaves `at-POINT-PID`. `slow` stretches every step, and `slow-read` every transfer.
`corrupt` spoils what a read brought. `hang-PID` stops that engine for good. `refuse` makes
decode workers reject every request.
"""

import asyncio
import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def zero(kv, blocks):
    for address in (kv.address + block * kv.block_bytes for block in blocks):
        if kv.cuda_index is None:
            ctypes.memset(address, 0, kv.block_bytes)
            continue
        import torch

        block = {
            "shape": (kv.block_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        torch.as_tensor(SimpleNamespace(__cuda_array_interface__=block), device="cuda").zero_()
        torch.cuda.synchronize()


def install(folder, role):
    os.environ.setdefault("DYN_LOG", "warn")
    from decode.lease_client import LeaseClient
    from decode.worker import DecodeWorker
    from splitserve.engine import load
    from splitserve.errors import BadInput
    from splitserve.runtime.transfer import KvAgent

    def is_held(point):
        held = (folder / f"hold-{point}").exists()
        if held:
            (folder / f"at-{point}-{os.getpid()}").touch()
        return held

    def pause(point):
        while is_held(point):
            time.sleep(0.005)

    load_runner, read, claim = load.load_runner, KvAgent.read, LeaseClient.claim

    class FaultyRunner:
        def __init__(self, *arguments, **options):
            self.inner = load_runner(*arguments, **options)
            self.kv, self.weights_digest = self.inner.kv, self.inner.weights_digest

        def run(self, chunks):
            if (folder / f"hang-{os.getpid()}").exists():
                time.sleep(1000)  # a held step wakes to look at its file, which counts as progress
            pause(f"{role}-step")
            if (folder / "slow").exists():
                time.sleep(0.01)
            return self.inner.run(chunks)

    def faulty_read(agent, peer, local_blocks, remote_blocks, timeout_s):
        pause("read")
        if (folder / "slow-read").exists():
            time.sleep(0.5)
        read(agent, peer, local_blocks, remote_blocks, timeout_s)
        if (folder / "corrupt").exists():
            zero(agent._kv, local_blocks)

    async def faulty_claim(leases, handoff, checksum):
        while is_held("claim"):
            await asyncio.sleep(0.005)
        return await claim(leases, handoff, checksum)

    async def faulty_generate(worker, *arguments, generate=DecodeWorker.generate):
        if (folder / "refuse").exists():
            raise BadInput("refused for a test")
        await generate(worker, *arguments)

    DecodeWorker.generate = faulty_generate
    load.load_runner, KvAgent.read, LeaseClient.claim = FaultyRunner, faulty_read, faulty_claim


if "FAULTS" in os.environ and sys.orig_argv[2:4] in (["-m", "prefill"], ["-m", "decode"]):
    install(Path(os.environ["FAULTS"]), sys.orig_argv[3])
