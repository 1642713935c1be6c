"""A seeded soak of an oversubscribed 2P+2D with a tiny random-weight model and real NIXL.

Clients send requests with shared prefixes and every option, and cancel some at a random moment,
while one fault follows another. Every answer, and every part of a cancelled or failed one, is
compared with that of one undisturbed aggregated worker that caches nothing.

The hidden faults come first. Router, frontend and supervisor live through them, so their memory
and open files can be compared. The rest of the run mixes in the fatal ones.
"""

import asyncio
import itertools
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.soak_cases import Case, make_case
from benchmarks.soak_client import Answer, ask
from benchmarks.soak_faults import FATAL, HIDDEN, Disturber, Fault
from benchmarks.soak_server import Server
from benchmarks.table import Row, record
from splitserve.runtime.messages import DeploymentStatus
from tests.serving.cluster import cluster, leftovers
from tests.tiny_model import write_tiny_model

NUM_CLIENTS = 6
CANCELLED_SHARE = 0.13


class Footprint(NamedTuple):
    memory_bytes: int
    open_files: int


@dataclass
class Tally:
    sent: int = 0
    cancelled: int = 0
    interrupted: int = 0  # ended with an error during a fatal fault
    cache_hits: int = 0
    wrong: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # or hung, which no fault excuses
    leaked: list[str] = field(default_factory=list)
    faults: Counter[Fault] = field(default_factory=Counter)
    footprints: list[Footprint] = field(default_factory=list, repr=False)


class Soak:
    def __init__(self, server: Server, cases: list[tuple[Case, Answer]], seed: int) -> None:
        self._server, self._cases, self._rng = server, cases, random.Random(seed)
        self._disturber = Disturber(server, self._rng)
        self.tally = Tally()

    async def run(self, num_requests: int, faults: list[Fault]) -> None:
        """The requests last as long as the faults do. Then nothing may be left of them."""
        await self._server.whole()
        tally, first, num_struck = self.tally, self.tally.sent, 0

        async def client(rng: random.Random) -> None:
            while tally.sent - first < num_requests or num_struck < len(faults):
                due = num_requests * (num_struck + 1) / len(faults)
                is_behind = tally.sent - first < due and not self._disturber.is_out
                await asyncio.sleep(rng.expovariate(1 / (0.02 if is_behind else 0.3)))
                await self._request(rng)

        async with asyncio.TaskGroup() as group:
            for _ in range(NUM_CLIENTS):
                group.create_task(client(random.Random(self._rng.random())))
            for fault in faults:
                tally.footprints.append(_footprint(await self._disturber.strike(fault)))
                tally.faults[fault] += 1
                num_struck += 1
                if fault not in FATAL and num_struck % len(HIDDEN) == 0:
                    print(f"{tally.faults.total()} faults: {tally}", flush=True)
        deadline = time.monotonic() + 20
        while (left := leftovers(await self._server.whole())) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        tally.leaked += [*left, *self._disturber.take_survivors()]

    async def _request(self, rng: random.Random) -> None:
        tally, (case, expected), answer = self.tally, rng.choice(self._cases), Answer()
        tally.sent += 1
        sent_at = time.monotonic()
        task = asyncio.create_task(ask(self._server.url, str(self._server.model), case, answer))
        if tally.cancelled < CANCELLED_SHARE * tally.sent:
            await asyncio.sleep(rng.uniform(0.001, 0.03))
            task.cancel()
        await asyncio.wait([task])
        error = None if task.cancelled() else task.exception()
        is_whole = not (task.cancelled() or error)
        if not (answer == expected if is_whole else answer.begins(expected)):
            tally.wrong.append(f"{case} gave {answer}, and not {expected}")
        tally.cancelled += task.cancelled()
        tally.cache_hits += answer.cached_tokens > 0
        if error and self._disturber.excuses(sent_at) and not isinstance(error, TimeoutError):
            tally.interrupted += 1
        elif error:
            tally.failed.append(f"{error!r} after {self._disturber.latest}")


def _footprint(status: DeploymentStatus) -> Footprint:
    lasting = [psutil.Process(pid) for pid in (status.pid, *(p.pid for p in status.processes))]
    return Footprint(sum(p.memory_info().rss for p in lasting), sum(p.num_fds() for p in lasting))


async def soak(model: Path, rounds: list[tuple[int, list[Fault]]], seed: int = 0) -> Tally:
    """Each round is a number of requests, and the faults that they meet."""
    rng, num_requests = random.Random(seed), sum(count for count, _ in rounds)
    cases = [make_case(rng, index) for index in range(min(num_requests // 2, 600))]
    with cluster(model, "1A", prefix_caching=False) as alone:
        answered = [(case, await ask(alone.url, str(model), case, Answer())) for case in cases]
    with tempfile.TemporaryDirectory() as state_dir:
        server = Server(model, Path(state_dir))
        try:
            run = Soak(server, answered, seed)
            for count, faults in rounds:
                await run.run(count, faults)
        finally:
            survivors = await server.kill()
    run.tally.leaked += survivors
    return run.tally


def _rows(tally: Tally, early: Footprint, late: Footprint) -> list[Row]:
    victims = Counter(fault.victim for fault in tally.faults.elements() if fault.blow != "resplit")
    struck = ", ".join(f"{victim} {count}" for victim, count in victims.items())
    faults = f"{tally.faults.total()} faults: {struck}, resplit {tally.faults[Fault('resplit')]}"
    sent = (
        f"{tally.sent:,} requests, {tally.cancelled:,} cancelled, {tally.cache_hits:,} cache hits"
    )
    found = (
        f"{len(tally.wrong)} wrong, {len(tally.failed)} failed or hung, {len(tally.leaked)} leaks"
    )
    num_fatal = sum(tally.faults[fault] for fault in FATAL)
    fatal = f"... requests that ended with an error during the {num_fatal} fatal faults"
    rows = [
        Row(f"Soak: {sent}; {faults}", found, "one undisturbed worker", "", "", "none", "measured"),
        Row(fatal, f"{tally.interrupted:,}", "", "", "", "", "measured"),
    ]
    for name, before, after in (
        ("memory, MB", early.memory_bytes / 1e6, late.memory_bytes / 1e6),
        ("open files", early.open_files, late.open_files),
    ):
        measure = f"... router, frontend and supervisor after the first round: {name}"
        peer, ratio = f"{before:.0f} a quarter into it", f"{after / before:.2f}x"
        rows.append(Row(measure, f"{after:.0f}", peer, "", ratio, "flat", "measured"))
    return rows


def main() -> None:
    hidden = [*itertools.islice(itertools.cycle(HIDDEN), 26 * len(HIDDEN))]
    mixed = [*itertools.islice(itertools.cycle(HIDDEN + FATAL), 300 - len(hidden))]
    with tempfile.TemporaryDirectory() as folder:
        tally = asyncio.run(
            soak(write_tiny_model(Path(folder)), [(23_000, hidden), (7_000, mixed)])
        )
    print(tally)
    # Both are taken after the same fault and in the same layout.
    last = len(hidden) - 1
    record("soak", _rows(tally, tally.footprints[last - 20 * len(HIDDEN)], tally.footprints[last]))
    raise SystemExit(bool(tally.wrong or tally.failed or tally.leaked))


if __name__ == "__main__":
    main()
