"""The most requests that the endpoint relays, by the number of frontends and routers.

Clients send short requests without a pause to one emulated H100, which keeps up. On a small
machine more processes only share the same cores. So each is also held to a small share of a core,
by stopping it whenever it is ahead, as if it had a slow core to itself.
"""

import asyncio
import gc
import itertools
import os
import signal
import time

import aiohttp
import psutil
import uvloop

from benchmarks.processes import cpu_s
from benchmarks.table import Row, record
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

WARM_S, MEASURED_S, SHARE = 2.5, 6, 0.15
KEYS = {"backend": "emulated", "device": "h100", "stream_interval": 4, "benchmark": True}


async def hold_to(share, pid):
    began, before = time.monotonic(), cpu_s(pid)
    try:
        while True:
            is_ahead = cpu_s(pid) - before > share * (time.monotonic() - began)
            os.kill(pid, signal.SIGSTOP if is_ahead else signal.SIGCONT)
            await asyncio.sleep(0.02)
    finally:
        os.kill(pid, signal.SIGCONT)


async def ceiling(served, share, num_clients):
    """Requests a second, and how busy the machine was."""
    num_done, prompt = 0, prompt_of(16)

    async def client(number, session):
        nonlocal num_done
        await asyncio.sleep(number / num_clients)
        while True:
            await served.complete(prompt, 8, session=session)
            num_done += 1

    pids = [process.pid for process in served.status().processes] if share else []
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(hold_to(share, pid)) for pid in pids]
        tasks += [group.create_task(client(number, session)) for number in range(num_clients)]
        await asyncio.sleep(WARM_S)
        before, began, _ = num_done, time.monotonic(), psutil.cpu_percent()
        await asyncio.sleep(MEASURED_S)
        found = (num_done - before) / (time.monotonic() - began), psutil.cpu_percent() / 100
        for task in tasks:
            task.cancel()
    return found


def rows():
    found = {}
    for count in (1, 2, 4):
        with cluster("llama3.1-8b", "1A", frontends=count, routers=count, **KEYS) as up:
            for share, num_clients in ((None, 128), (SHARE, 24 * count)):
                found[share, count] = uvloop.run(ceiling(up, share, num_clients))
    for share, count in itertools.product((SHARE, None), (1, 2, 4)):
        (qps, busy), (first, _) = found[share, count], found[share, 1]
        limit = f"each held to {share:.0%} of a core" if share else "sharing the machine"
        yield Row(
            f"`--frontends {count} --routers {count}`, {limit}",
            f"{qps:.0f} requests/s",
            "one of each" if count > 1 else "",
            f"the machine was {busy:.0%} busy",
            f"{qps / first:.2f}x" if count > 1 else "",
            "",
            "emulated",
        )


if __name__ == "__main__":
    gc.disable()
    record("front_ceiling", list(rows()))
