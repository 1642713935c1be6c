"""How a step passes time: really, in a thread, or for as long as the step-cost table says."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from splitserve.engine.runner import Chunk, Runner
from splitserve.policy.step_costs import StepCosts, StepWork

# A step that still burns CPU after this long is spinning on something, such as a hung GPU.
_LONGEST_STEP_S = 600.0
# How far behind its timeline an emulation may fall and still catch up.
_MOST_LAG_S = 0.05


class Stepper(Protocol):
    async def run(self, chunks: Sequence[Chunk], work: StepWork, was_idle: bool) -> list[int]: ...

    def run_drafts(self, chunks: Sequence[Chunk]) -> list[int]:
        """The tokens of drafts that the last step kept, whose time that step has taken."""

    def load(self, rank: int, chunk: Chunk) -> float:
        """Start to fill the chunk's blocks from host memory. Returns how many seconds are left."""

    def stalled_s(self) -> float:
        """How long the present step has made no progress."""


class RealStepper:
    """Runs steps in one thread, so that the event loop keeps streaming and pulling."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "engine")
        thread_id = self._thread.submit(threading.get_ident).result()
        self._cpu_clock = time.pthread_getcpuclockid(thread_id)
        self._started: float | None = None
        self._cpu_s = 0.0
        self._progressed = 0.0

    async def run(self, chunks: Sequence[Chunk], work: StepWork, was_idle: bool) -> list[int]:
        self._started = self._progressed = time.monotonic()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._runner.run, chunks))
        finally:
            self._started = None

    def run_drafts(self, chunks: Sequence[Chunk]) -> list[int]:
        raise AssertionError("the embedded engine is never deployed with drafts")

    def load(self, rank: int, chunk: Chunk) -> float:
        raise AssertionError("the embedded engine is never deployed with host memory")

    def stalled_s(self) -> float:
        """A big model's step can take minutes, so progress is judged by the thread's CPU time."""
        if self._started is None:
            return 0.0
        now, cpu_s = time.monotonic(), time.clock_gettime(self._cpu_clock)
        if cpu_s > self._cpu_s and now - self._started < _LONGEST_STEP_S:
            self._cpu_s, self._progressed = cpu_s, now
        return now - self._progressed


class EmulatedStepper:
    def __init__(self, runner: Runner, costs: StepCosts) -> None:
        self._runner = runner
        self._costs = costs
        self._ends = 0.0
        self._copies_end: defaultdict[int, float] = defaultdict(float)  # by rank

    async def run(self, chunks: Sequence[Chunk], work: StepWork, was_idle: bool) -> list[int]:
        # A step starts when the last was due to end: our own overhead is not the GPU's.
        now = time.monotonic()
        starts = now if was_idle else max(self._ends, now - _MOST_LAG_S)
        self._ends = starts + self._costs.step_ms(work) / 1000
        tokens = self._runner.run(chunks)
        await asyncio.sleep(max(self._ends - time.monotonic(), 0))
        return tokens

    def run_drafts(self, chunks: Sequence[Chunk]) -> list[int]:
        return self._runner.run(chunks)

    def load(self, rank: int, chunk: Chunk) -> float:
        started = time.monotonic()
        self._runner.run([chunk])
        return self._copy(rank, started, len(chunk.token_ids) * self._costs.host_token_ms)

    def pull(self, rank: int, started: float, num_tokens: int) -> float:
        """How many seconds are left of a hand-off, whose fixed time includes a model's state."""
        return self._copy(rank, started, self._costs.transfer_ms(num_tokens))

    def stalled_s(self) -> float:
        return 0.0

    def _copy(self, rank: int, started: float, copy_ms: float) -> float:
        """A rank makes one copy at a time, beside its steps."""
        self._copies_end[rank] = max(started, self._copies_end[rank]) + copy_ms / 1000
        return max(self._copies_end[rank] - time.monotonic(), 0)
