"""The simulator's speed on one core, and the time and memory of whole plans.

The simulator's peer is the engine's own scheduler on a virtual clock, with the same workers. A plan
is timed as a command, from start to exit. A cold one has no compiled code and no cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.reference import REFERENCE, planned
from benchmarks.table import Row, record
from harness.models import bounds_of
from harness.plan.search.runs import Runs
from harness.plan.simulator.run import Queries, simulate
from harness.workload.load import load_workload
from tests.harness.plan.simulator.real_cluster import RealCluster

_PEER_QUERIES = 1000
PLANS = (
    ("llama2-70b", "rtx-pro-6000", 8, "server"),
    ("llama2-70b", "rtx-pro-6000", 8, "interactive"),
    ("llama2-70b", "rtx-pro-6000", 8, "offline"),
    ("llama3.1-8b", "b200", 8, "server"),
    ("llama2-70b", "gb200", 72, "server"),
    ("llama2-70b", "gb200", 72, "interactive"),
)


def simulator_row(layout):
    workload, bounds = load_workload(REFERENCE), bounds_of(REFERENCE)
    result = planned(layout, workload)
    queries = Runs(REFERENCE, workload).run(result.groups, result.qps).queries
    times_s = [_seconds(lambda: simulate(result.groups, bounds, queries)) for _ in range(9)]
    ours = len(queries.arrivals_ms) / np.median(times_s)
    first = Queries(*(column[:_PEER_QUERIES] for column in vars(queries).values()))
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


def plan_row(cache, model, device, devices, scenario):
    state = "warm" if any(cache.iterdir()) else "cold"
    flags = f"--model {model} --device {device} --devices {devices} --scenario {scenario}"
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache)}
    command = [Path(sys.executable).with_name("splitserve"), "plan", *flags.split()]
    began = time.perf_counter()
    child = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    took_s, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"splitserve plan {flags} failed")
    return Row(
        f"Plan, {model} on {devices} x {device}, {scenario.title()}, {state}",
        f"{took_s:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        *("", "", ""),
        "60 s" if devices > 8 else f"{45 if state == 'cold' else 10} s, 1 GB",
        "measured",
    )


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main():
    # The plans come first, because a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as cache:
        plans = [plan_row(Path(cache), *case) for case in (PLANS[0], *PLANS)]
    record("plan_speed", [*map(simulator_row, ("8A", "3P+5D")), *plans])


if __name__ == "__main__":
    main()
