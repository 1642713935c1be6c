"""The steps that the engine's benchmarks time, and the best speed of each."""

import ctypes
import os
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from splitserve.engine.runner import Chunk, Runner, Sampling

BLOCK_SIZE = 16
PROMPT_TOKENS = 128  # before a decode
DECODE_STEPS = 8
_TABLE_BLOCKS = (PROMPT_TOKENS + DECODE_STEPS) // BLOCK_SIZE + 1
NUM_BLOCKS = 32 * _TABLE_BLOCKS
MODES = {"exact": {"weights": "bf16"}, "fast": {"weights": "int8", "kv_dtype": "bf16"}}


class Case(NamedTuple):
    is_prefill: bool
    size: int  # of the prompt, or of the batch

    def __str__(self) -> str:
        return f"Prefill, {self.size:,} tokens" if self.is_prefill else f"Decode, batch {self.size}"


PREFILLS = [Case(True, 128), Case(True, 1024)]
DECODES = [Case(False, 1), Case(False, 8), Case(False, 32)]


class Best(defaultdict[Hashable, float]):
    """The highest of each figure: on a shared machine, noise only ever slows things."""

    def __init__(self) -> None:
        super().__init__(float)

    def note(self, key: Hashable, value: float) -> None:
        self[key] = max(self[key], value)


def use_cores(count: int, cores: list[int]) -> None:
    """Pin every thread of this process, and so the children that it starts."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores[-count:])


def warm_up(runner: Runner) -> None:
    """Fill every block with real KV, so that no timed step meets a fresh page."""
    runner.run([Chunk(_tokens(BLOCK_SIZE), 0, [0], Sampling())])
    kv = runner.kv
    for block in range(1, kv.num_blocks):
        ctypes.memmove(kv.address + block * kv.block_bytes, kv.address, kv.block_bytes)


def tokens_per_s(runner: Runner, case: Case) -> float:
    """By the wall clock, with sampling. A prefill is one step, and a decode several."""
    if case.is_prefill:
        steps = [[Chunk(_tokens(case.size), 0, list(range(NUM_BLOCKS)), Sampling())]]
    else:
        tables = [list(range(row, NUM_BLOCKS, 32)) for row in range(case.size)]
        steps = [
            [Chunk([1000 + row], position, table, Sampling()) for row, table in enumerate(tables)]
            for position in range(PROMPT_TOKENS, PROMPT_TOKENS + DECODE_STEPS)
        ]
    started = time.perf_counter()
    for chunks in steps:
        runner.run(chunks)
    return case.size * len(steps) / (time.perf_counter() - started)


def _tokens(count: int) -> list[int]:
    return list(range(1000, 1000 + count))
