"""The kernels that carry a recurrent state through a prompt, and on by one token."""

from functools import cache
from typing import NamedTuple

import numpy as np

from harness.plan.costs.tables.files import Source, Table, fit_terms, rows_of, where, words_of

_HEAD_VALUES = 128 * 128  # of a head's state, in every table
_STEP_TOKENS = 8192  # the prefill step that is read


class RecurrenceLine(NamedTuple):
    launch_ms: float
    decode_ms: float  # for each request, with a state in float32
    prefill_token_ms: float


@cache
def recurrence_line(
    source: Source, kernel: str, num_values: int, prompt: int
) -> RecurrenceLine | None:
    """For a state of this many values on one GPU. None if no engine's table has the GPU.

    A kernel works through one prompt in order, so with few heads a long prompt is slower.
    """
    options = []
    for rank, each in enumerate(source.and_others()):
        table = _without_convolutions(each, kernel)
        if table and table["seq_len"].max() > 1:  # the A100's has no prefill
            counts = np.unique(table["num_v_heads"])
            distances = np.abs(np.log(counts * _HEAD_VALUES / num_values)) + 0.3 * (rank > 0)
            options.append((distances.min(), counts[distances.argmin()], table))
    if not options:
        return None
    _, num_heads, table = min(options, key=lambda option: option[0])
    table = where(table, table["num_v_heads"] == num_heads)
    scale = float(num_values / (num_heads * _HEAD_VALUES))

    decodes = where(table, table["seq_len"] == 1)
    batches = np.unique(decodes["batch_size"])
    times = np.array([decodes["latency"][decodes["batch_size"] == n].min() for n in batches])
    launch_ms, decode_ms = fit_terms(np.column_stack([1 + 0 * batches, batches]), times, times)

    steps = where(table, (table["num_tokens"] == _STEP_TOKENS) & (table["seq_len"] >= 128))
    distances = np.abs(np.log(steps["seq_len"] / prompt))
    prefill_ms = float(np.median(steps["latency"][distances == distances.min()]))
    return RecurrenceLine(launch_ms, decode_ms * scale, prefill_ms / _STEP_TOKENS * scale)


@cache
def _without_convolutions(source: Source, kernel: str) -> Table:
    """Some of those were timed with Python's launches, and some faster than memory allows."""
    table, names = rows_of(source, kernel), words_of(source, kernel, "kernel_source")
    kept = [index for index, name in enumerate(names) if "conv1d" not in name]
    return where(table, np.isin(table["kernel_source"], kept)) if table else {}
