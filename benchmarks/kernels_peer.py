"""The CPU kernels against llama.cpp and vLLM, with SmolLM2-135M and -1.7B on one core.

The contenders take turns, and each figure is the best of all rounds. A peer's is also the best of
its settings, and only the faster peer is shown. vLLM is timed only in prefill. A decode follows a
prompt of 128 tokens. Our times and vLLM's include sampling; llama.cpp's do not. Medians are given
too, since a busy hyperthread on a shared host can slow AMX fivefold. With AVX2, only the smaller
model runs.
"""

import itertools
import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks import engine_steps as steps
from benchmarks import llama_cpp, vllm_peer
from benchmarks.engine_steps import Case
from benchmarks.instructions import instruction_set, section
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from benchmarks.vllm_prefill import prefill_timer
from splitserve.config.model_config import read_model_config
from splitserve.config.spec import DEFAULT_MODEL
from splitserve.engine.load import load_runner
from splitserve.hub import locate

Timer = Callable[[Case], float]  # gives tokens/s
Speeds = dict[tuple[str, Case], list[float]]  # one for each round

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Heat(NamedTuple):
    """Each round times fewer of a peer's settings: the fastest in this case or the one before."""

    case: Case
    settings_in_round: tuple[int | None, ...]  # None is all
    targets: dict[str, str]  # by the modes that run


_MANY, _FEW = (None, 3, 2, 2, *[1] * 4), (None, 1, 1)
_BOTH, _FAST = {"exact": "", "fast": ""}, {"fast": "1.5x"}
HEATS = {
    DEFAULT_MODEL: [
        Heat(Case(True, 128), _MANY, _BOTH),
        Heat(Case(True, 1024), (3, 1, 1, 1), _BOTH | _FAST),
        Heat(Case(True, 4096), (2, 1, 1), _BOTH | _FAST),
        Heat(Case(False, 1), _MANY, _BOTH | {"exact": "1.15x"}),
        Heat(Case(False, 8), _FEW, _BOTH),
        Heat(Case(False, 32), (3, 1, 1), _BOTH),
    ],
    LARGE_MODEL: [
        Heat(Case(True, 128), _FEW, _BOTH),
        Heat(Case(True, 1024), (2, 1, 1), _FAST),
        Heat(Case(True, 4096), (1, 1), _FAST),
        Heat(Case(False, 1), (None, 2, 1, 1), _BOTH | {"exact": "1.15x"}),
    ],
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


def llama_cpp_timers(build: llama_cpp.Build, model: str) -> dict[str, Timer]:
    bench = [build.program("llama-batched-bench"), "-t", "1", "--output-format", "jsonl"]
    return {
        f"llama.cpp {kind}, flash attention {flash}": partial(
            llama_cpp_speed, [*bench, "-m", build.model(model, kind), "-fa", flash]
        )
        for kind, flash in itertools.product(build.kinds, ("on", "off"))
    }


def best_of_runs(timer: Timer, case: Case) -> float:
    return max(timer(case) for _ in range(num_runs(case)))


def race(
    heats: list[Heat], ours: dict[str, Timer], peers: list[dict[str, Timer]], limits: Limits
) -> Speeds:
    """A peer is its settings' timers."""
    speeds: Speeds = defaultdict(list)
    for number in range(max(len(heat.settings_in_round) for heat in heats)):
        limits.measure()
        for before, (case, counts, targets) in zip([heats[0], *heats], heats, strict=False):
            if number >= len(counts):
                continue
            guide = case if number else before.case
            timers = {mode: ours[mode] for mode in targets}
            for settings in peers if case.is_prefill else peers[:1]:
                ranked = sorted(settings, key=lambda name: -max(speeds[name, guide], default=0))
                timers |= {name: settings[name] for name in ranked[: counts[number]]}
            for name, timer in timers.items():
                speeds[name, case].append(timer(case))
                print(f"{case}: {name}: {speeds[name, case][-1]:.1f}", flush=True)
    return speeds


def rows_of(model: str, build: llama_cpp.Build) -> Iterator[Row]:
    peers = [llama_cpp_timers(build, model)]
    with ExitStack() as stack:
        kinds = vllm_peer.KINDS if build.name == "native" else ()  # vLLM cannot be held to AVX2
        vllms = {f"vLLM {kind}": stack.enter_context(prefill_timer(model, kind)) for kind in kinds}
        peers.append({name: partial(best_of_runs, timer) for name, timer in vllms.items()})
        folder = locate(model, with_weights=True)
        pool = {"num_blocks": steps.NUM_BLOCKS, "block_size": steps.BLOCK_SIZE}
        ours: dict[str, Timer] = {}
        for mode, options in steps.MODES.items():
            runner = load_runner(folder, **options, **pool)
            steps.warm_up(runner)
            ours[mode] = partial(best_of_runs, partial(steps.tokens_per_s, runner))
        for timer, case in itertools.product(vllms.values(), steps.PREFILLS):
            timer(case)  # waits for its start, and lets it prepare for this shape
        limits = Limits(read_model_config(folder))
        speeds = race(HEATS[model], ours, peers, limits)

    print(f"one core: {limits.flop_per_s / 1e9:.0f} GFLOP/s, {limits.bytes_per_s / 1e9:.1f} GB/s")
    for mode, (case, _, targets) in itertools.product(steps.MODES, HEATS[model]):
        if mode not in targets:
            continue
        timed = [(speeds[name, case], name) for name in itertools.chain(*peers)]
        found, (rival, name) = speeds[mode, case], max(timed, key=lambda p: max(p[0], default=0))
        yield Row(
            f"{model.split('-')[1]}, {mode}: {str(case).lower()}, tokens/s",
            f"{max(found):.1f}",
            f"{max(rival):.1f} ({name})",
            f"{limits.tokens_per_s(case):.1f}" if mode == "exact" else "",
            f"{max(found) / max(rival):.2f}x (medians: {median(found) / median(rival):.2f}x)",
            targets[mode] if build.name == "native" else "",
            "measured",
        )


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    steps.use_cores(1, sorted(os.sched_getaffinity(0)))
    models = [DEFAULT_MODEL] if instruction_set() == "AVX2" else list(HEATS)
    record(section("kernels_peer"), [row for each in models for row in rows_of(each, build)])


if __name__ == "__main__":
    main()
