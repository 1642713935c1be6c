"""Telling a hybrid from the split that has the same workers."""

import numpy as np
from msgspec import structs

from harness.plan.search.runs import Run
from splitserve.config.layout import Layout, Role

NO_PROMPTS = 0.005  # a hybrid that keeps fewer than this share of its prompts acts as a split


def as_split(hybrid: Layout) -> Layout:
    return Layout(hybrid.prefill, structs.replace(hybrid.decode, role=Role.DECODE))


def local_share(run: Run) -> float:
    """The share of the prompts that the generating workers prefilled themselves."""
    return float(run.outcome.workers["num_local"].sum()) / len(run.queries.arrivals_ms)


def local_work_share(run: Run) -> float:
    """Their share of prefill's work. With a cache they get the prompts that need the least."""
    if run.outcome.cached_lens is None:
        return local_share(run)
    workers = run.outcome.workers
    return float(np.average(1 - workers["only_prefills"], weights=workers["num_prefill_tokens"]))
