"""What a deployment of SmolLM2 costs beside its steps: when busy, in memory, and when idle.

Busy: one aggregated worker has a core to itself, and 16 clients fill it with prompts of 64
tokens and streamed answers of about 32. The share is its engine thread's CPU time over the time
that passed, so the event loop, the scheduler and any gap between steps all count against it.
Memory and idleness are those of 1P+1D after the same load. The peak counts the pages of the
pool that were touched, so nothing is subtracted for it.
"""

import asyncio
import itertools
import os
import time
from pathlib import Path

import psutil

from benchmarks.processes import cpu_s, thread_cpu_s
from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

BUSY_S, IDLE_S = 12, 15


async def keep_busy(served, duration_s):
    numbers = itertools.count()  # a prompt that was sent before would come from the cache

    async def client(seed):
        end = time.monotonic() + duration_s
        while time.monotonic() < end:
            await served.complete(prompt_of(64, next(numbers)), 24 + seed)

    await asyncio.gather(*(client(seed) for seed in range(16)))


async def engine_share():
    cores = os.sched_getaffinity(0)
    with cluster(DEFAULT_MODEL, "1A") as served:
        [worker], status = served.workers(), served.status()
        for pid in (status.pid, *(process.pid for process in status.processes)):
            for thread in thread_cpu_s(pid):
                os.sched_setaffinity(thread, cores - {int(worker.devices[0])} or cores)
        load = asyncio.create_task(keep_busy(served, BUSY_S + 3))
        await asyncio.sleep(3)
        before, began = thread_cpu_s(worker.pid), time.monotonic()
        await asyncio.sleep(BUSY_S)
        after, passed_s = thread_cpu_s(worker.pid), time.monotonic() - began
        await load
    for thread in thread_cpu_s(os.getpid()):
        os.sched_setaffinity(thread, cores)
    return max(used - before.get(thread, 0) for thread, used in after.items()) / passed_s


async def at_rest():
    with cluster(DEFAULT_MODEL, "1P+1D") as served:
        await keep_busy(served, 3)
        peak_mb = max(_peak_bytes(worker.pid) for worker in served.workers()) / 1e6
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before, began = sum(cpu_s(each.pid) for each in family), time.monotonic()
        await asyncio.sleep(IDLE_S)
        used_s = sum(cpu_s(each.pid) for each in family) - before
        return peak_mb, used_s / (time.monotonic() - began)


def _peak_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main():
    share = asyncio.run(engine_share())
    peak_mb, idle = asyncio.run(at_rest())
    rows = [
        ("Engine steps' share of a busy worker's time", f"{share:.1%}", "100%", "95%"),
        ("CPU of an idle 1P+1D, all processes", f"{idle:.1%} of a core", "", "under 5%"),
        ("Peak memory of a worker", f"{peak_mb:.0f} MB", "", "under 1 GB plus its pool"),
    ]
    record(
        "footprint",
        [Row(m, ours, "", limit, "", target, "measured") for m, ours, limit, target in rows],
    )


if __name__ == "__main__":
    main()
