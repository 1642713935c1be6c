"""Long work: spreading it over the cores, and telling the user how it goes."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from splitserve.host import num_usable_cores

T = TypeVar("T")
R = TypeVar("R")

INTERVAL_S = 4.0
_MOST_THREADS = 4  # each holds a run's arrays


@dataclass
class Progress:
    """The planner sets `stage`, from any thread."""

    subject: str = "planning"
    is_over: bool = False
    _stage: str = "reading the step costs"

    @property
    def stage(self) -> str:
        return self._stage

    @stage.setter
    def stage(self, stage: str) -> None:
        if self.is_over:  # after an interrupt, the program cannot exit until its threads have
            raise CancelledError
        self._stage = stage


@contextlib.contextmanager
def reported(say: Callable[[str], None] | None) -> Iterator[Progress]:
    """A thread speaks, so that no compilation or single long run passes in silence."""
    progress, done, began = Progress(), threading.Event(), time.monotonic()

    def report() -> None:
        while say and not done.wait(INTERVAL_S):
            with contextlib.suppress(OSError):  # a plan outlives its terminal
                say(f"{progress.subject}, {time.monotonic() - began:.0f} s: {progress.stage}")

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        progress.is_over = True
        done.set()
        thread.join()


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Independent simulations on several cores. The simulator releases the interpreter lock."""
    pool = ThreadPoolExecutor(min(_MOST_THREADS, num_usable_cores()))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the rest
