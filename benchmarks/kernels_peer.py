"""The CPU kernels against llama.cpp, with SmolLM2-135M-Instruct on one core.

The contenders take turns, and each figure is the best of all rounds. llama.cpp's is also the best
of f16 and q8_0, with flash attention and without. A decode follows a prompt of 128 tokens. Our
times include sampling; llama.cpp's do not.
"""

import itertools
import json
import os
import subprocess
from collections.abc import Iterator

from benchmarks import engine_steps as steps
from benchmarks import llama_cpp
from benchmarks.engine_steps import Case
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from splitserve.engine.load import load_runner
from splitserve.hub import locate
from splitserve.model_config import read_model_config
from splitserve.spec import DEFAULT_MODEL

ROUNDS = 2
TARGETS = {
    ("bf16", Case(True, 128)): "1.25x",
    ("bf16", Case(True, 1024)): "1.2x",
    ("bf16", Case(False, 1)): "0.9x",
    ("int8", Case(False, 1)): "1.4x",
    ("bf16", Case(False, 8)): "1.5x",
    ("bf16", Case(False, 32)): "1.5x",
}


def peer_speeds(command: list[str]) -> Iterator[tuple[Case, float]]:
    def run(*flags: str) -> list[dict[str, float]]:
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
        lines = (done.stdout + done.stderr).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    # With -pps it computes one prompt and copies its KV to each sequence, outside the timing.
    decodes = ("-npp", str(steps.PROMPT_TOKENS), "-ntg", str(steps.DECODE_STEPS), "-pps")
    for result in run("-c", "8192", *decodes, "-npl", "1,1,8,32"):
        yield Case(True, steps.PROMPT_TOKENS), result["speed_pp"]
        yield Case(False, int(result["pl"])), result["speed_tg"]
    # A context laid out for many sequences could slow a single one.
    for result in run("-c", "1280", *decodes[2:4], "-npp", "128,128,1024", "-npl", "1"):
        yield Case(True, int(result["pp"])), result["speed_pp"]
        if result["pp"] == steps.PROMPT_TOKENS:
            yield Case(False, 1), result["speed_tg"]


def main() -> None:
    bench = [llama_cpp.program("llama-batched-bench"), "-t", "1", "--output-format", "jsonl"]
    peers = {
        f"{kind}, flash attention {flash}": [*bench, "-m", llama_cpp.model(kind), "-fa", flash]
        for kind, flash in itertools.product(llama_cpp.KINDS, ("on", "off"))
    }
    steps.use_cores(1, sorted(os.sched_getaffinity(0)))
    folder = locate(DEFAULT_MODEL, with_weights=True)
    pool = {"num_blocks": steps.NUM_BLOCKS, "block_size": steps.BLOCK_SIZE}
    runners = {kind: load_runner(folder, weights=kind, **pool) for kind in ("bf16", "int8")}
    for runner in runners.values():
        steps.warm_up(runner)
    best, limits = steps.Best(), Limits(read_model_config(folder))
    for _, (name, command) in itertools.product(range(ROUNDS), peers.items()):
        for case, speed in peer_speeds(command):
            best.note((name, case), speed)
        limits.measure()
        for weights, case in TARGETS:
            if case.size < 1024 or name.endswith("off"):
                best.note((weights, case), steps.tokens_per_s(runners[weights], case))

    print(f"one core: {limits.flop_per_s / 1e9:.0f} GFLOP/s, {limits.bytes_per_s / 1e9:.1f} GB/s")
    for name in peers:
        print(name, [round(best[name, case]) for case in steps.PREFILLS + steps.DECODES])
    rows = []
    for (weights, case), target in TARGETS.items():
        ours = best[weights, case]
        peer, name = max((best[name, case], name) for name in peers)
        limit = limits.tokens_per_s(case, 1 if weights == "int8" else 2)
        measure = f"{case}{', int8' if weights == 'int8' else ''}, tokens/s"
        figures = f"{ours:.0f}", f"{peer:.0f} (llama.cpp {name})", f"{limit:.0f}"
        rows.append(Row(measure, *figures, f"{ours / peer:.2f}x", target, "measured"))
    record("kernels_peer", rows)


if __name__ == "__main__":
    main()
