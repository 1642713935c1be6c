"""A seeded soak of an oversubscribed 2P+2D with a tiny random-weight model and real NIXL.

Four clients send requests, greedy and seeded, and cancel some at a random moment. Meanwhile
workers are killed, frozen and resplit, one fault at a time. Every answer, and every part of a
cancelled one, is compared with that of one undisturbed aggregated worker. The pools are small
enough to preempt. Memory is that of the processes that live throughout.
"""

import asyncio
import contextlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.table import Row, record
from tests.serving.client import prompt_of
from tests.serving.cluster import HASTY, cluster, leftovers
from tests.tiny_model import write_tiny_model

FAULTS = ("kill", "freeze", "kill", "pause", "resplit")
OTHER_LAYOUTS = ("1P+3D", "3P+1D", "2P+2A")
CANCELLED_SHARE = 0.13


@dataclass
class Tally:
    sent: int = 0
    cancelled: int = 0
    wrong: int = 0
    failed: list = field(default_factory=list)  # a hung request fails at the client's deadline
    faults: Counter = field(default_factory=Counter)
    leaked: dict = field(default_factory=dict)
    memory_bytes: list = field(default_factory=list)
    migrations: int = 0


async def soak(model, num_requests, num_faults, seed=0):
    rng, tally = random.Random(seed), Tally()
    with cluster(model, "1A") as alone:
        cases = [await _case(alone, rng, index) for index in range(min(num_requests, 400))]
    settings = {"kv_blocks": 20, "block_size": 16, "max_num_tokens": 64}
    with cluster(model, "2P+2D", deadlines=HASTY, **settings) as served:

        def allowance():  # so that the requests last as long as the faults do
            return num_requests * min(tally.faults.total() + 1, num_faults) / num_faults

        async def client(rng):
            while tally.sent < num_requests or tally.faults.total() < num_faults:
                await asyncio.sleep(
                    rng.expovariate(1 / (0.05 if tally.sent < allowance() else 0.3))
                )
                await _request(served, rng, rng.choice(cases), tally)

        clients = [client(random.Random(rng.random())) for _ in range(4)]
        await asyncio.gather(_disturb(served, rng, num_faults, tally), *clients)
        with contextlib.suppress(AssertionError):
            await served.clean()
        status = served.status()
        tally.leaked, tally.migrations = leftovers(status), status.router.migrations
    return tally


async def _case(alone, rng, index):
    prompt, max_tokens = prompt_of(rng.randint(1, 150), index), rng.choice([1, 2, 20, 40, 80])
    options = rng.choice([{}, {"temperature": 1, "seed": index}]) | {"ignore_eos": index % 2 == 0}
    return prompt, max_tokens, options, await alone.complete(prompt, max_tokens, **options)


async def _request(served, rng, case, tally):
    prompt, max_tokens, options, expected = case
    tally.sent += 1
    task, completion = served.begin(prompt, max_tokens, **options)
    if tally.cancelled < CANCELLED_SHARE * tally.sent:
        await asyncio.sleep(rng.uniform(0.001, 0.02))
        task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        tally.cancelled += 1
        tally.wrong += completion.ids != expected.ids[: len(completion.ids)]
    elif task.exception():
        tally.failed.append(repr(task.exception()))
    else:
        tally.wrong += completion != expected


async def _disturb(served, rng, num_faults, tally):
    for index in range(num_faults):
        fault, status = FAULTS[index % len(FAULTS)], await served.look()
        victim = rng.choice(status.workers)
        if fault == "resplit":
            is_home = status.layout == "2P+2D"
            await served.resplit(rng.choice(OTHER_LAYOUTS) if is_home else "2P+2D")
        elif fault == "pause":  # it wakes, perhaps after the router has given it up
            os.kill(victim.pid, signal.SIGSTOP)
            await asyncio.sleep(rng.uniform(0.2, 2.2))
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim.pid, signal.SIGCONT)
        else:
            os.kill(victim.pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            while victim.pid in [worker.pid for worker in (await served.look()).workers]:
                await asyncio.sleep(0.05)
        await served.whole()
        tally.faults[fault] += 1
        lasting = [status.pid, *(process.pid for process in status.processes)]
        tally.memory_bytes.append(sum(psutil.Process(pid).memory_info().rss for pid in lasting))


def main():
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        tally = asyncio.run(soak(write_tiny_model(Path(folder)), 10_000, 100))
    print(tally, f"in {time.monotonic() - began:.0f} s")
    early, late = (tally.memory_bytes[index] / 1e6 for index in (24, -1))
    faults = ", ".join(f"{count} {name}s" for name, count in tally.faults.items())
    run = f"Soak: {tally.sent:,} requests, {tally.cancelled:,} cancelled; {faults}"
    found = f"{tally.wrong} wrong, {len(tally.failed)} failed or hung, {len(tally.leaked)} leaks"
    memory = "Soak: memory of router, frontend and supervisor at the end"
    rows = [
        Row(run, found, "one undisturbed worker", "", "", "none", "measured"),
        Row(
            memory,
            f"{late:.0f} MB",
            f"{early:.0f} MB a quarter in",
            "",
            f"{late / early:.2f}x",
            "flat",
            "measured",
        ),
    ]
    record("soak", rows)
    raise SystemExit(bool(tally.wrong or tally.failed or tally.leaked))


if __name__ == "__main__":
    main()
