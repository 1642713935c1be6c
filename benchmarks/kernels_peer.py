"""The CPU kernels against llama.cpp and vLLM, with SmolLM2-135M-Instruct on one core.

The contenders take turns, and each figure is the best of all rounds. A peer's is also the best of
its settings. vLLM is timed only in prefill. A decode follows a prompt of 128 tokens. Our times and
vLLM's include sampling; llama.cpp's do not. Medians are given too, since a busy hyperthread on a
shared host can slow AMX fivefold.
"""

import itertools
import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import engine_steps as steps
from benchmarks import llama_cpp, vllm_peer
from benchmarks.engine_steps import Case
from benchmarks.instructions import instruction_set
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from benchmarks.vllm_prefill import prefill_timer
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import DEFAULT_MODEL
from splitserve.engine.load import load_runner
from splitserve.hub import locate

Timer = Callable[[Case], float]  # gives tokens/s
Speeds = dict[tuple[str, Case], list[float]]  # one for each round

# How many of a peer's settings each round times; None is all. Quick cases get more rounds.
_MANY_ROUNDS = (None, 3, 2, 2, *[1] * 8)
SETTINGS_IN_ROUND = {
    Case(True, 128): _MANY_ROUNDS,
    Case(True, 1024): (3, 1, 1, 1),
    Case(False, 1): _MANY_ROUNDS,
    Case(False, 8): (None, 1, 1, 1),
    Case(False, 32): (3, 1, 1, 1),
}
SHORTER = {Case(True, 1024): Case(True, 128), Case(False, 32): Case(False, 8)}  # picks the first 3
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


def num_runs(case: Case) -> int:
    """In a round, for every contender. The first of two short runs warms it up."""
    return 2 if case.size < (1024 if case.is_prefill else 32) else 1


def llama_cpp_speed(command: list[str], case: Case) -> float:
    sizes = ",".join([str(case.size)] * num_runs(case))
    flags = {"-npp": sizes, "-ntg": 1, "-npl": 1, "-c": case.size + 256}
    if not case.is_prefill:
        flags = {"-npp": steps.PROMPT_TOKENS, "-ntg": steps.DECODE_STEPS, "-npl": sizes}
        flags["-c"] = 256 * case.size
    # With -pps it computes one prompt and copies its KV to each sequence, outside the timing.
    command = [*command, "-pps", *(str(word) for pair in flags.items() for word in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    key = "speed_pp" if case.is_prefill else "speed_tg"
    return max(float(json.loads(line)[key]) for line in lines)


def llama_cpp_timers(build: llama_cpp.Build) -> dict[str, Timer]:
    bench = [build.program("llama-batched-bench"), "-t", "1", "--output-format", "jsonl"]
    return {
        f"llama.cpp {kind}, flash attention {flash}": partial(
            llama_cpp_speed, [*bench, "-m", build.model(kind), "-fa", flash]
        )
        for kind, flash in itertools.product(build.kinds, ("on", "off"))
    }


def best_of_runs(timer: Timer, case: Case) -> float:
    return max(timer(case) for _ in range(num_runs(case)))


def race(ours: dict[str, Timer], peers: list[dict[str, Timer]], limits: Limits) -> Speeds:
    """A peer is its settings' timers. Each round takes fewer of them, the fastest so far."""
    speeds: Speeds = defaultdict(list)
    for number in range(max(map(len, SETTINGS_IN_ROUND.values()))):
        limits.measure()
        for case, counts in SETTINGS_IN_ROUND.items():
            if number >= len(counts):
                continue
            guide = case if number else SHORTER.get(case, case)
            timers = dict(ours)
            for settings in peers if case.is_prefill else peers[:1]:
                ranked = sorted(settings, key=lambda name: -max(speeds[name, guide], default=0))
                timers |= {name: settings[name] for name in ranked[: counts[number]]}
            for name, timer in timers.items():
                speeds[name, case].append(timer(case))
                print(f"{case}: {name}: {speeds[name, case][-1]:.1f}", flush=True)
    return speeds


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    peers = [llama_cpp_timers(build)]
    with ExitStack() as stack:
        # vLLM cannot be held to AVX2.
        kinds = vllm_peer.KINDS if build.name == "native" else ()
        vllms = {f"vLLM {kind}": stack.enter_context(prefill_timer(kind)) for kind in kinds}
        peers.append({name: partial(best_of_runs, timer) for name, timer in vllms.items()})
        folder = locate(DEFAULT_MODEL, with_weights=True)
        pool = {"num_blocks": steps.NUM_BLOCKS, "block_size": steps.BLOCK_SIZE}
        ours: dict[str, Timer] = {}
        for mode, options in steps.MODES.items():
            runner = load_runner(folder, **options, **pool)
            steps.warm_up(runner)
            ours[mode] = partial(best_of_runs, partial(steps.tokens_per_s, runner))
        for timer, case in itertools.product(vllms.values(), steps.PREFILLS):
            timer(case)  # waits for its start, and lets it prepare for this shape
        steps.use_cores(1, sorted(os.sched_getaffinity(0)))
        limits = Limits(read_model_config(folder))
        speeds = race(ours, peers, limits)

    print(f"one core: {limits.flop_per_s / 1e9:.0f} GFLOP/s, {limits.bytes_per_s / 1e9:.1f} GB/s")
    rows = []
    for ((mode, case), target), settings in itertools.product(TARGETS.items(), peers):
        timed = [(speeds[name, case], name) for name in settings if speeds[name, case]]
        if not timed:
            continue
        found, (rival, name) = speeds[mode, case], max(timed, key=lambda pair: max(pair[0]))
        measure = f"{case}{', fast mode' if mode == 'fast' else ''}, tokens/s"
        figures = (
            f"{max(found):.0f} ({instruction_set()})",
            f"{max(rival):.0f} ({name})",
            f"{limits.tokens_per_s(case):.0f}" if mode == "exact" else "",
            f"{max(found) / max(rival):.2f}x (medians: {median(found) / median(rival):.2f}x)",
        )
        has_target = mode == "fast" or settings is peers[0]
        rows.append(Row(measure, *figures, target if has_target else "", "measured"))
    record(build.section("kernels_peer"), rows)


if __name__ == "__main__":
    main()
