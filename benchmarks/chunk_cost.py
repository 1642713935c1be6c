"""The CPU time that a streamed chunk and a request cost in front of the workers.

For a chunk, 240 long answers stream token by token from four emulated workers. For a request,
answers of one token come at 60 a second. The peer is Dynamo's frontend by itself, in round-robin,
which is its cheapest mode. The arms take turns, and each figure is the median of its turns.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import time
from unittest import mock

import aiohttp
import numpy as np
import uvloop

from benchmarks.processes import cpu_s, dynamos_own_url, thread_cpu_s
from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from splitserve.runtime.multiplex import SWITCH
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

NUM_STREAMS, QPS, MEASURED_S, NUM_TURNS = 240, 60, 8, 3
KEYS = {"backend": "emulated", "device": "rtx-pro-6000", "devices": 4, "stream_interval": 1}
ARMS = {
    "stock": ({"router": "dynamo", "stock_mode": "round-robin"}, "0"),
    "ours": ({}, "1"),
    "through Dynamo": ({}, "0"),
}


async def measure(served):
    """Microseconds for a chunk, then a request: in Dynamo's frontend, our gate and our router."""
    frontend, *routers = (process.pid for process in served.status().processes)
    if not routers:
        served.url = await dynamos_own_url(served, frontend)
    num_chunks = 0

    def used_us():
        gate_s = thread_cpu_s(frontend)[frontend]
        return 1e6 * np.array([cpu_s(frontend) - gate_s, gate_s, sum(map(cpu_s, routers))])

    async def stream(session, seed):
        nonlocal num_chunks
        body = {"model": served.deployment.model, "prompt": prompt_of(16, seed), "stream": True}
        body |= {"max_tokens": 1500, "ignore_eos": True}
        async with session.post(f"{served.url}/v1/completions", json=body) as got:
            got.raise_for_status()
            async for data in got.content.iter_any():
                num_chunks += data.count(b"data: ")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        streams = asyncio.gather(*(stream(session, seed) for seed in range(NUM_STREAMS)))
        await asyncio.sleep(4)
        before, num_before, began = used_us(), num_chunks, time.monotonic()
        await asyncio.sleep(MEASURED_S)
        chunk_us = (used_us() - before) / (num_chunks - num_before)
        print(f"{(num_chunks - num_before) / (time.monotonic() - began):.0f} chunks/s", chunk_us)
        streams.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await streams
    traffic = Traffic(served, ((prompt_of(220, seed), 1) for seed in itertools.count()))
    await traffic.offer(QPS, 2)
    before = used_us()
    outcomes = await traffic.offer(QPS, MEASURED_S)
    request_us = (used_us() - before) / len(outcomes)
    await traffic.finish()
    assert not any(each.error for each in outcomes)
    return chunk_us, request_us


def cost(keys, multiplex):
    with (
        mock.patch.dict(os.environ, {SWITCH: multiplex}),
        cluster("llama2-70b", "4A", benchmark=True, prefix_caching=False, **KEYS | keys) as served,
    ):
        return uvloop.run(measure(served))


def rows():
    turns = [[cost(*arm) for arm in ARMS.values()] for _ in range(NUM_TURNS)]
    stock, *ours = np.median(turns, axis=0)
    for kind, (unit, target) in enumerate((("chunk", "at most 1.8x"), ("request", ""))):
        for how, found in zip(("our workers", "workers called through Dynamo"), ours, strict=True):
            parts = "{:,.0f} µs: frontend {:,.0f}, gate {:,.0f}, router {:,.0f}"
            yield Row(
                f"CPU for a {unit}, {how}",
                parts.format(found[kind].sum(), *found[kind]),
                f"{stock[kind].sum():,.0f} µs",
                "",
                f"{found[kind].sum() / stock[kind].sum():.2f}x",
                target,
                "emulated",
            )


if __name__ == "__main__":
    gc.disable()
    record("chunk_cost", list(rows()))
