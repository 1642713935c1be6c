"""Telling the user how a run is going, in lines that suit a terminal and a log alike."""

import sys
from collections.abc import Callable

from harness.mlperf.job import Progress

Say = Callable[[str], None]

_FIRST_INTERVAL_S = 10.0
_LONGEST_INTERVAL_S = 60.0


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def progress_printer(say: Say) -> Callable[[Progress, int], None]:
    """A `TrialOptions.on_progress` that speaks less often as a run grows long."""
    due_s, was_warming = _FIRST_INTERVAL_S, False

    def tick(now: Progress, num_queries: int) -> None:
        nonlocal due_s, was_warming
        if was_warming and not now.is_warming:  # the run's clock starts anew
            due_s = _FIRST_INTERVAL_S
        was_warming = now.is_warming
        if now.elapsed_s >= due_s:
            due_s += min(max(_FIRST_INTERVAL_S, now.elapsed_s / 3), _LONGEST_INTERVAL_S)
            late = f", {now.num_late:,} late" if now.num_late else ""
            refused = f", {now.num_refused:,} refused" if now.num_refused else ""
            total = f" of {num_queries:,}" if now.num_done + now.num_open <= num_queries else ""
            done = "warming the caches" if now.is_warming else f"{now.num_done:,}{total} answered"
            say(f"  {now.elapsed_s:.0f} s: {done}, {now.num_open:,} in flight{late}{refused}")

    return tick
