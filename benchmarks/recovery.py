"""How long a client waits when a process fails, with SmolLM2 and the default deadlines.

Eight streams run through 1P+2D, and the decode worker that has the most is killed, or stopped
with SIGSTOP, 20 tokens in. The wait is the longest gap between two tokens of any stream. The
recomputation is the time that the same deployment, undisturbed, takes to give first tokens for
the moved streams' prompts and answers, sent together. Prefix caching is off, since prompts repeat.
"""

import asyncio
import itertools
import os
import signal
import time

import aiohttp

from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from tests.serving.client import Refused, prompt_of
from tests.serving.cluster import cluster, until

PROMPT_TOKENS, SEEN_TOKENS = 64, 20


async def longest_gap(served, blow):
    streams = [served.begin(prompt_of(PROMPT_TOKENS, seed), 60) for seed in range(8)]
    await until(lambda: all(len(completion.ids) >= SEEN_TOKENS for _, completion in streams))
    victim = max(served.workers("decode"), key=lambda worker: worker.in_flight)
    os.kill(victim.pid, blow)
    struck, lengths = time.monotonic(), sorted(len(completion.ids) for _, completion in streams)
    answers = await asyncio.gather(*(task for task, _ in streams))
    gap_s = max(b - a for each in answers for a, b in itertools.pairwise(each.times) if b > struck)
    await served.clean()
    began, moved = time.monotonic(), lengths[: victim.in_flight]
    await asyncio.gather(*(served.complete(prompt_of(PROMPT_TOKENS + n), 1) for n in moved))
    return gap_s, time.monotonic() - began


async def outage(served, name):
    [victim] = [process for process in served.status().processes if process.name == name]
    os.kill(victim.pid, signal.SIGKILL)
    began = time.monotonic()
    while True:
        try:
            await served.complete([5], 1)
        except (Refused, aiohttp.ClientError):
            await asyncio.sleep(0.05)
        else:
            return time.monotonic() - began


async def measure():
    with cluster(DEFAULT_MODEL, "1P+2D", prefix_caching=False) as served:
        await served.complete(prompt_of(PROMPT_TOKENS), 4)
        kill_s, redo_s = await longest_gap(served, signal.SIGKILL)
        freeze_s, _ = await longest_gap(served, signal.SIGSTOP)
        router_s = await outage(served, "router")
    redone = f"recomputation, {redo_s:.2f} s"
    return [
        Row(
            "Longest gap in a stream after `kill -9` of its decode worker",
            f"{kill_s:.2f} s",
            redone,
            "the peer",
            f"{kill_s - redo_s:+.2f} s",
            "+1 s",
            "measured",
        ),
        Row(
            "Longest gap after its decode worker freezes",
            f"{freeze_s:.2f} s",
            "",
            "",
            "",
            "5 s",
            "measured",
        ),
        Row(
            "No service after `kill -9` of the router",
            f"{router_s:.2f} s",
            "",
            "",
            "",
            "resumes by itself",
            "measured",
        ),
    ]


if __name__ == "__main__":
    record("recovery", asyncio.run(measure()))
