"""The CPU kernels against our torch path, with SmolLM2-135M-Instruct on one core.

Both run the same steps in turn, and each figure is the best of the rounds. A decode follows a
prompt of 128 tokens. The later rows compare the engine with itself: in its fast mode, without
AMX where the CPU has it, and on two cores (`tp2`).
"""

import os
from itertools import product

import torch

from benchmarks import engine_steps as steps
from benchmarks.instructions import held_to_avx2, instruction_set, section
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from splitserve.config.spec import DEFAULT_MODEL
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import may_use_tiles
from splitserve.engine.model import load_model
from splitserve.engine.torch_runner import TorchRunner
from splitserve.hub import locate

ROUNDS = 3


def main() -> None:
    held_to_avx2(__doc__)
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(1)
    checkpoint = open_checkpoint(locate(DEFAULT_MODEL, with_weights=True))
    pool = (checkpoint, steps.NUM_BLOCKS, steps.BLOCK_SIZE)
    model = load_model(checkpoint, torch.device("cpu"), torch.float32)
    runners = {"kernels": CpuRunner(*pool), "torch": TorchRunner(model, *pool[1:])}
    runners["fast"] = CpuRunner(*pool, int8=True, bf16_kv=True)
    if may_use_tiles():
        runners["exact without AMX"] = CpuRunner(*pool, amx=False)
        runners["fast without AMX"] = CpuRunner(*pool, int8=True, bf16_kv=True, amx=False)
    if len(cores) > 1:
        runners["tp2"] = CpuRunner(*pool, num_threads=2)
    for runner in runners.values():
        steps.warm_up(runner)
    cases, best, limits = steps.PREFILLS + steps.DECODES, steps.Best(), Limits(checkpoint.config)
    for _ in range(ROUNDS):
        limits.measure()
        for case in cases:
            for name, runner in runners.items():
                steps.use_cores(2 if name == "tp2" else 1, cores)
                best.note((name, case), steps.tokens_per_s(runner, case))
    steps.use_cores(len(cores), cores)

    rows = []
    for case in cases:
        ours, peer = best["kernels", case], best["torch", case]
        limit = limits.tokens_per_s(case)
        figures = f"{ours:.0f} ({instruction_set()})", f"{peer:.0f} (torch)", f"{limit:.0f}"
        ratios = f"{ours / peer:.2f}x", "1.2x" if case.is_prefill else "2x"
        rows.append(Row(f"{case}, tokens/s", *figures, *ratios, "measured"))
    for case in cases:
        fast, exact = best["fast", case], best["kernels", case]
        figures = f"{fast:.0f}", f"{exact:.0f} (exact)", "", f"{fast / exact:.2f}x"
        rows.append(Row(f"{case}, fast mode, tokens/s", *figures, "", "measured"))
    for mode, case in product(("exact", "fast"), cases) if may_use_tiles() else []:
        tiles = best["kernels" if mode == "exact" else mode, case]
        vectors = best[f"{mode} without AMX", case]
        figures = f"{tiles:.0f}", f"{vectors:.0f} (without AMX)", "", f"{tiles / vectors:.2f}x"
        rows.append(Row(f"{case}, {mode} with AMX, tokens/s", *figures, "", "measured"))
    for case in cases if "tp2" in runners else []:
        two, one = best["tp2", case], best["kernels", case]
        figures = f"{two:.0f}", f"{one:.0f} (one core)", f"{2 * limits.tokens_per_s(case):.0f}"
        rows.append(Row(f"{case}, `tp2`, tokens/s", *figures, f"{two / one:.2f}x", "", "measured"))
    record(section("kernels"), rows)


if __name__ == "__main__":
    main()
