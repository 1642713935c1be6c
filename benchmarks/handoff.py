"""A hand-off of 1,024 tokens of SmolLM2's KV between two processes, against a plain copy.

Both pools are fragmented. The NIXL read, with its descriptors and its wait, alternates with one
contiguous memcpy of as many bytes between the same kind of pages. Medians of 40.
"""

import ctypes
import multiprocessing
import os
import time
from statistics import median

import numpy as np

from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from splitserve.engine.load import load_runner
from splitserve.hub import locate
from splitserve.runtime.transfer import KvAgent

BLOCK_SIZE, NUM_BLOCKS, NUM_TOKENS = 16, 512, 1024


def pool():
    """A real runner's pool, with every page touched."""
    folder = locate(DEFAULT_MODEL, with_weights=True)
    runner = load_runner(folder, weights="bf16", num_blocks=NUM_BLOCKS, block_size=BLOCK_SIZE)
    kv = runner.kv
    size = kv.num_blocks * kv.block_bytes
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(kv.address))
    blocks = memory.reshape(kv.num_blocks, -1)
    blocks[:] = np.arange(kv.num_blocks, dtype=np.uint8)[:, None]
    return runner, blocks


def own(connection):
    runner, _ = pool()
    agent = KvAgent(runner.kv)
    connection.send(agent.describe())
    connection.recv()


def main():
    os.environ["UCX_NET_DEVICES"] = "lo"
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    owner = context.Process(target=own, args=(theirs,), daemon=True)
    owner.start()
    runner, blocks = pool()
    agent, peer = KvAgent(runner.kv), ours.recv()
    agent.add_peer(peer)
    rng, count, reads, copies = np.random.default_rng(0), NUM_TOKENS // BLOCK_SIZE, [], []
    for turn in range(40):
        local, remote = (rng.permutation(NUM_BLOCKS)[:count].tolist() for _ in range(2))
        began = time.perf_counter()
        agent.read(peer.name, local, remote, timeout_s=10)
        reads.append(time.perf_counter() - began)
        assert (blocks[local, -1] == np.array(remote).astype(np.uint8)).all()
        parts = blocks.reshape(-1, count * blocks.shape[1])
        began = time.perf_counter()
        np.copyto(parts[turn % len(parts)], parts[(turn + 3) % len(parts)])
        copies.append(time.perf_counter() - began)
    agent.close()
    owner.kill()
    num_bytes = count * runner.kv.block_bytes
    read, copy = (num_bytes / median(times) / 1e9 for times in (reads, copies))
    measure = f"KV hand-off, {NUM_TOKENS:,} tokens ({num_bytes / 1e6:.0f} MB)"
    cells = (f"{read:.1f} GB/s", f"memcpy, {copy:.1f} GB/s", "the peer", f"{read / copy:.2f}x")
    record("handoff", [Row(measure, *cells, "0.7x", "measured")])


if __name__ == "__main__":
    main()
