"""Real vLLM workers on two cores, as 1P+1D: against Dynamo's own router, and against the plan.

Both deployments stay up, and take turns at a closed loop that keeps their workers busy. In each
round ours also serves a longer workload, which is planned after `calibrate` on the shorter one.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks import vllm_peer
from benchmarks.planned_load import COMMAND, printed
from benchmarks.processes import cpu_s
from benchmarks.table import Row, record

SPLIT = ("--device", "cpu", "--layout", "1P+1D", "--backend", "vllm")
# The bounds are loose, since only our router would refuse what misses them.
BOUNDS = ("--ttft-ms", "20000", "--tpot-ms", "2000")
SHORT, LONG = "64:16", "128:32"
CLIENTS, TRIAL_S, ROUNDS = 16, 8, 6


@contextlib.contextmanager
def serving(router, state):
    words = ("serve", *SPLIT, *BOUNDS, "--workload", SHORT, "--no-prefix-caching")
    words += ("--router", router, "--worker-python", vllm_peer.python())
    words += ("--port", "0", "--state-dir", state, "--json")
    with subprocess.Popen([COMMAND, *words], stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout.readline():
                sys.exit(f"the split did not start with --router {router}")
            status = printed("status", "--state-dir", state)
            trial(status, SHORT, f"{state}-warm-up")  # at which the workers shake hands
            yield status
        finally:
            server.terminate()


def closed_loop(workload):
    length = ("--min-duration-s", TRIAL_S, "--min-queries", 3 * CLIENTS)
    return (*BOUNDS, "--workload", workload, "--ignore-eos", "--concurrency", CLIENTS, *length)


class Trial(NamedTuple):
    tokens_per_s: float
    cpu_ms: float  # of a request, in all the deployment's processes; other load changes it little


def trial(status, workload, out):
    family = psutil.Process(status["pid"]).children(recursive=True)
    before_s = sum(cpu_s(each.pid) for each in family)
    ran = printed("bench", "--url", status["url"], *closed_loop(workload), "--out", out)
    used_s = sum(cpu_s(each.pid) for each in family) - before_s
    found = Trial(ran["tokens_per_s"], 1000 * used_s / ran["num_queries"])
    print(Path(out).name, found, file=sys.stderr)
    return found


def planned_tokens_per_s(benches, calibration):
    printed("calibrate", *benches, *SPLIT, "--out", calibration)
    plan = printed("plan", *SPLIT, *closed_loop(LONG), "--calibration", calibration)
    return plan["layouts"][0]["tokens_per_s"]


def spread(figures):
    return f"{median(figures):.0f} ({min(figures):.0f} to {max(figures):.0f})"


def race_row(measure, ours, stock, target):
    ratio, peer = f"{median(ours) / median(stock):.2f}x", f"{spread(stock)}, Dynamo's router"
    return Row(measure, spread(ours), peer, "", ratio, target, "measured")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving("splitserve", folder / "a") as our, serving("dynamo", folder / "b") as their:
            cases = [("ours", our, SHORT), ("stock", their, SHORT), ("long", our, LONG)]
            trials = {case: [] for case, *_ in cases}
            for turn in range(ROUNDS):
                for case, status, workload in cases[turn % 3 :] + cases[: turn % 3]:
                    trials[case].append(trial(status, workload, folder / f"{case}-{turn}"))
        planned = planned_tokens_per_s(sorted(folder.glob("ours-*")), folder / "calibration.json")
    (ours, our_ms), (stock, stock_ms), (long, _) = (zip(*t, strict=True) for t in trials.values())
    title = f"vLLM 1P+1D on the CPU, {SHORT}, {CLIENTS} clients, tokens/s"
    rows = [
        race_row(title, ours, stock, "1.00x"),
        race_row("... CPU time of a request, ms", our_ms, stock_ms, ""),
        Row(
            f"... tokens/s at {LONG}, planned after `calibrate` on {SHORT}",
            f"{planned:.0f} predicted",
            f"{spread(long)} measured",
            "",
            f"{planned / median(long):.2f}x",
            "0.75x to 1.25x",
            "predicted, measured",
        ),
    ]
    record("vllm_split", rows)


if __name__ == "__main__":
    main()
