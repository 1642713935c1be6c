"""Telling the user what a long plan is doing. A short one says nothing."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

INTERVAL_S = 4.0


@dataclass
class Progress:
    """The planner sets `stage`, from any thread."""

    subject: str = "planning"
    stage: str = "reading the step costs"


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
        done.set()
        thread.join()
