"""Time the embedded engine's steps on this CPU. Run as a child, so that it can be pinned."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from splitserve.config.model_config import read_model_config
from splitserve.config.spec import KvDtype, Weights
from splitserve.engine.load import kv_bytes_per_token, load_runner
from splitserve.engine.runner import Chunk, Runner, Sampling
from splitserve.errors import SplitserveError
from splitserve.policy.step_costs import StepCosts

_BLOCK_SIZE = 16
_TOKEN_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_SHORT_CONTEXT, _LONG_CONTEXT = 16, 512
_BATCH, _CHUNK = 16, 64
_ROUNDS = 25  # a shared core has slow spells, and a short profile would meet only one or none
_ROUNDS_S = 8.0  # no further round begins after this
_LONGEST_STEP_MS = 4000.0  # a large model's table ends here
_TRANSFER_BYTES_PER_MS = 3e6  # NIXL between two processes, with blocks of about a megabyte
_PR_SET_PDEATHSIG = 1


class _Steps:
    """Made-up steps. No two sequences share a block, so none finds its KV in a cache."""

    def __init__(self, runner: Runner, num_threads: int, long_context: int) -> None:
        self._runner = runner
        self._blocks_each = long_context // _BLOCK_SIZE + _CHUNK // _BLOCK_SIZE
        # One thread's CPU time leaves out what other processes took from it.
        self._clock = time.thread_time if num_threads == 1 else time.perf_counter
        ctypes.memset(runner.kv.address, 0, runner.kv.num_blocks * runner.kv.block_bytes)

    def time_ms(self, batch: int, count: int, start: int, samples: bool) -> float:
        chunks = []
        for index in range(batch):
            blocks = list(range(index * self._blocks_each, self._runner.kv.num_blocks))
            chunks.append(Chunk([0] * count, start, blocks, Sampling() if samples else None))
        began = self._clock()
        self._runner.run(chunks)
        return (self._clock() - began) * 1000


def profile(
    folder: Path, weights: Weights, kv_dtype: KvDtype | None, num_threads: int
) -> StepCosts:
    config = read_model_config(folder)
    kv_bytes = kv_bytes_per_token(config, cuda=False, kv_dtype=kv_dtype)
    long = int(np.clip(2**29 // (_BATCH * kv_bytes), 64, _LONG_CONTEXT))
    runner = load_runner(
        folder,
        weights=weights,
        kv_dtype=kv_dtype,
        num_blocks=_BATCH * (long + _CHUNK) // _BLOCK_SIZE,
        block_size=_BLOCK_SIZE,
        num_threads=num_threads,
    )
    steps = _Steps(runner, num_threads, long)
    began = time.monotonic()

    one, short = (1, 1, _SHORT_CONTEXT, True), (_BATCH, 1, _SHORT_CONTEXT, True)
    far, late = (_BATCH, 1, long, True), (1, _CHUNK, long, False)
    taken = {case: [steps.time_ms(*case)] for case in (one, short, far, late)}
    counts: list[int] = []
    for count in _TOKEN_COUNTS:
        counts.append(count)
        taken[1, count, 0, False] = [ms := steps.time_ms(1, count, 0, False)]
        if ms > _LONGEST_STEP_MS and count >= _CHUNK:
            break
    for _ in range(_ROUNDS - 1):
        if time.monotonic() - began < _ROUNDS_S:
            for case, times in taken.items():
                times.append(steps.time_ms(*case))

    # A rate follows the mean. The first round also pays for touching fresh memory.
    usual = {case: float(np.mean(times[1:] or times)) for case, times in taken.items()}
    plain = {count: usual[1, count, 0, False] for count in counts}
    pair_ms = max(0.0, usual[late] - plain[_CHUNK]) / (_CHUNK * long)
    context_ms = max(0.0, usual[far] - usual[short]) / (_BATCH * (long - _SHORT_CONTEXT))
    # Sampling reads the output matrix once a step, and multiplies by it once a token.
    head_one_ms = max(0.0, usual[one] - plain[1] - _SHORT_CONTEXT * context_ms)
    head_many_ms = usual[short] - plain[_BATCH] - _BATCH * _SHORT_CONTEXT * context_ms
    decode_ms = max(0.0, head_many_ms - head_one_ms) / (_BATCH - 1)
    head_ms = max(0.0, head_one_ms - decode_ms)
    dense_ms = [max(plain[count] - pair_ms * count**2 / 2, 1e-3) + head_ms for count in counts]
    return StepCosts(
        token_counts=tuple(counts),
        dense_ms=tuple(map(float, np.maximum.accumulate(dense_ms))),
        pair_ms=pair_ms,
        context_token_ms=context_ms,
        decode_ms=decode_ms,
        request_ms=0.0,
        transfer_base_ms=0.0,
        transfer_token_ms=kv_bytes / _TRANSFER_BYTES_PER_MS,
    )


def main() -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    job = tuple[str, Weights, KvDtype | None, list[int]]
    folder, weights, kv_dtype, cores = msgspec.json.decode(sys.argv[1], type=job)
    os.sched_setaffinity(0, cores)
    try:
        costs = profile(Path(folder), weights, kv_dtype, len(cores))
        sys.stdout.buffer.write(msgspec.json.encode(costs))
    except SplitserveError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
