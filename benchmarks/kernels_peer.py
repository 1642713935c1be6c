"""The CPU kernels against llama.cpp, with SmolLM2-135M-Instruct on one core.

The contenders take turns, and each figure is the best of all rounds. llama.cpp's is also the best
of its kinds of weights, with flash attention and without. A decode follows a prompt of 128 tokens.
Our times include sampling; llama.cpp's do not.
"""

import itertools
import json
import os
import subprocess

from benchmarks import engine_steps as steps
from benchmarks import llama_cpp
from benchmarks.engine_steps import Case
from benchmarks.instructions import instruction_set
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import DEFAULT_MODEL
from splitserve.engine.load import load_runner
from splitserve.hub import locate

SETTINGS_IN_ROUND = (None, 2, 1, 1)  # of the peer: all, then its fastest so far
TARGETS = {
    ("exact", Case(True, 128)): "1.25x",
    ("exact", Case(True, 1024)): "1.2x",
    ("exact", Case(False, 1)): "1x",
    ("exact", Case(False, 8)): "1.5x",
    ("exact", Case(False, 32)): "1.5x",
    ("fast", Case(True, 128)): "1.4x",
    ("fast", Case(True, 1024)): "1.4x",
    ("fast", Case(False, 1)): "1.6x",
    ("fast", Case(False, 8)): "",
    ("fast", Case(False, 32)): "",
}


def peer_speed(command: list[str], case: Case) -> float:
    # The first of two short runs warms it up.
    prompts = [case.size] * (2 if case.size < 1024 else 1)
    flags = {"-npp": ",".join(map(str, prompts)), "-ntg": 1, "-npl": 1, "-c": case.size + 256}
    if not case.is_prefill:
        batches = f"{case.size},{case.size}" if case.size < 32 else case.size
        flags = {"-npp": steps.PROMPT_TOKENS, "-ntg": steps.DECODE_STEPS, "-npl": batches}
        flags["-c"] = 256 * case.size
    # With -pps it computes one prompt and copies its KV to each sequence, outside the timing.
    command = [*command, "-pps", *(str(word) for pair in flags.items() for word in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    key = "speed_pp" if case.is_prefill else "speed_tg"
    return max(float(json.loads(line)[key]) for line in lines)


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    bench = [build.program("llama-batched-bench"), "-t", "1", "--output-format", "jsonl"]
    peers = {
        f"{kind}, flash attention {flash}": [*bench, "-m", build.model(kind), "-fa", flash]
        for kind, flash in itertools.product(build.kinds, ("on", "off"))
    }
    steps.use_cores(1, sorted(os.sched_getaffinity(0)))
    folder = locate(DEFAULT_MODEL, with_weights=True)
    pool = {"num_blocks": steps.NUM_BLOCKS, "block_size": steps.BLOCK_SIZE}
    runners = {
        mode: load_runner(folder, **options, **pool) for mode, options in steps.MODES.items()
    }
    for runner in runners.values():
        steps.warm_up(runner)
    best, limits = steps.Best(), Limits(read_model_config(folder))
    for num_settings, case in itertools.product(SETTINGS_IN_ROUND, steps.PREFILLS + steps.DECODES):
        limits.measure()
        ranked = sorted(peers, key=lambda name: -best[name, case])
        for name in ranked[:num_settings]:
            best.note((name, case), peer_speed(peers[name], case))
        for mode, _ in itertools.product(runners, range(2 if case.size < 1024 else 1)):
            if (mode, case) in TARGETS:
                best.note((mode, case), steps.tokens_per_s(runners[mode], case))

    print(f"one core: {limits.flop_per_s / 1e9:.0f} GFLOP/s, {limits.bytes_per_s / 1e9:.1f} GB/s")
    for name in peers:
        print(name, [round(best[name, case]) for case in steps.PREFILLS + steps.DECODES])
    rows, vectors = [], instruction_set()
    for (mode, case), target in TARGETS.items():
        ours = best[mode, case]
        peer, name = max((best[name, case], name) for name in peers)
        measure = f"{case}{', fast mode' if mode == 'fast' else ''}, tokens/s"
        figures = (
            f"{ours:.0f} ({vectors})",
            f"{peer:.0f} (llama.cpp {vectors}, {name})",
            f"{limits.tokens_per_s(case):.0f}" if mode == "exact" else "",
        )
        rows.append(Row(measure, *figures, f"{ours / peer:.2f}x", target, "measured"))
    record(build.section("kernels_peer"), rows)


if __name__ == "__main__":
    main()
