"""The simulator's speed on one core, and the time and memory of whole plans.

The simulator's peer is the engine's own scheduler on a virtual clock, with the same workers. A plan
is timed as a command, from start to exit. A cold one has no compiled code and no cache.

`python -m benchmarks.plan_speed prefixes` times a plan of 100,000 rows with `hash_ids` instead.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.reference import REFERENCE, planned
from benchmarks.table import Row, record, skip
from harness.models import bounds_of
from harness.plan.from_spec.questions import load_of
from harness.plan.simulator.run import simulate
from harness.workload.load import load_workload
from tests.harness.plan.simulator.real_cluster import RealCluster

_PEER_QUERIES = 1000
_TRACE_ROWS = 100_000
_REFERENCE = "--model llama2-70b --device rtx-pro-6000 --devices 8"
_SMALL = "--model llama3.1-8b --device h200 --devices 8"
_DEEPSEEK = "--model DEEPSEEK --workload 820-1024:820-1024"
_RACK = f"{_DEEPSEEK} --weights nvfp4 --device gb200"
_V4 = "--model DeepSeek-V4-Pro --workload 6554-8192:820-1024 --device gb300"
_OFFERS = "--offer h100:2.5 --offer h200:3 --offer b200:5 --offer gb200:6"
_DENSE = "--model llama2-70b --workload 3000:300 --tpot-ms 40"
_ONE_MACHINE, _LARGE = "4 s, 1 GB", "20 s, 1 GB"
COMMANDS = (  # with their targets
    (f"plan {_REFERENCE}", _ONE_MACHINE),
    (f"plan {_REFERENCE} --scenario interactive", _ONE_MACHINE),
    (f"plan {_REFERENCE} --scenario interactive --out OUT", ""),
    (f"plan {_REFERENCE} --scenario offline", _ONE_MACHINE),
    (f"plan {_REFERENCE} --qps 1000", _ONE_MACHINE),
    ("plan --model llama3.1-8b --device b200 --devices 8", _ONE_MACHINE),
    (f"plan {_SMALL} --workload 1000:8000", _ONE_MACHINE),
    (f"plan {_SMALL} --workload 1:128000", _ONE_MACHINE),
    ("plan --model llama2-70b --device gb200 --devices 72", _LARGE),
    (f"plan {_RACK} --layout 2Pdep4+1Ddep32 --concurrency 2048", "5 s"),
    (f"plan {_RACK} --devices 72 --tpot-ms 30", _LARGE),
    (f"plan {_RACK} --devices 72 --concurrency 4096", _LARGE),
    (f"plan {_V4} --devices 72 --tpot-ms 30", "30 s"),
    (f"size {_DEEPSEEK} --tpot-ms 50 --qps 200 {_OFFERS}", _LARGE),
    (f"size {_DENSE} --qps 40 {_OFFERS}", _LARGE),
    (f"plan {_DENSE} --device h200:16 --device h100:8", _LARGE),
    (f"plan {_DEEPSEEK} --tpot-ms 50 --device h200:32 --device b200:16", _LARGE),
)
WITH_PREFIXES = (
    COMMANDS[0],
    (f"plan {_SMALL} --workload TRACE --ttft-ms 10000 --tpot-ms 50", "60 s"),
)


def simulator_row(layout):
    workload, bounds = load_workload(REFERENCE), bounds_of(REFERENCE)
    result = planned(layout, workload)
    queries = load_of(REFERENCE, workload).run(result.groups, result.qps).queries
    times_s = [_seconds(lambda: simulate(result.groups, bounds, queries)) for _ in range(9)]
    ours = len(queries.arrivals_ms) / np.median(times_s)
    first = queries.first(_PEER_QUERIES)
    peer = _PEER_QUERIES / _seconds(RealCluster(result.groups, bounds, first).run)
    return Row(
        f"Simulator, {layout} at its best rate, requests/s on one core",
        f"{ours:,.0f}",
        f"{peer:,.0f} (the engine's scheduler)",
        "",
        f"{ours / peer:,.0f}x",
        "1,000,000",
        "measured",
    )


def command_row(cache, words, target, state="warm"):
    paths = {"DEEPSEEK": _deepseek(), "OUT": cache / "out", "TRACE": cache / "trace.jsonl"}
    paths["DeepSeek-V4-Pro"] = _deepseek().parents[2] / "serving-2" / "configs" / "DeepSeek-V4-Pro"
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache)}
    program = Path(sys.executable).with_name("splitserve")
    command = [program, *(paths.get(word, word) for word in words.split())]
    began = time.perf_counter()
    child = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    took_s, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"splitserve {words} failed")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Row(
        f"`{words.replace('DEEPSEEK', 'DeepSeek-R1')}`, {state}",
        f"{took_s:.1f} s ({cpu_s:.1f} s of CPU), {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        *("", "", ""),
        target,
        "measured",
    )


def write_trace(path):
    """Made-up conversations in Mooncake's format, with about its lengths and repeats."""
    rng, rows, num_ids = np.random.default_rng(0), [], 1
    while len(rows) < _TRACE_ROWS:
        time_s, ids = rng.uniform(0, _TRACE_ROWS / 3.4), [0]  # all have one system prompt
        length = 512 + int(rng.lognormal(8.7, 1.1))
        for _ in range(rng.geometric(0.55)):
            length, answer = min(length, 120_000), min(1 + int(rng.exponential(340)), 2000)
            count = -(-length // 512) - len(ids)
            ids, num_ids = [*ids, *range(num_ids, num_ids + count)], num_ids + count
            rows.append((round(1000 * time_s), length, answer, ids))
            time_s, ids = time_s + rng.lognormal(4.5, 1), ids[: length // 512]
            length += answer + int(rng.lognormal(5, 1.5))
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    with path.open("w") as file:
        for row in sorted(rows[:_TRACE_ROWS]):
            print(json.dumps(dict(zip(keys, row, strict=True))), file=file)


def _deepseek():
    data = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
    return data / "serving" / "configs" / "DeepSeek-R1-0528"


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def plan_rows(commands):
    with tempfile.TemporaryDirectory() as cache:
        write_trace(Path(cache) / "trace.jsonl")
        cold = command_row(Path(cache), commands[0][0], "45 s, 1 GB", "cold")
        return [cold, *(command_row(Path(cache), *case) for case in commands)]


def main():
    if sys.argv[1:] == ["prefixes"]:
        return record("plan_speed prefixes", plan_rows(WITH_PREFIXES))
    if not _deepseek().is_dir():
        skip("SPLITSERVE_TEST_DATA does not name the folder that has DeepSeek's config")
    plans = plan_rows(COMMANDS)  # first, because a child's peak memory starts from its parent's
    return record("plan_speed", [*map(simulator_row, ("8A", "3P+5D")), *plans])


if __name__ == "__main__":
    main()
