"""Load a million-row trace, beside pandas: `python -m benchmarks.load_trace`.

The traces are made here, in Azure's form (CSV) and Mooncake's (JSON Lines, with block hashes that
four rows at a time share).
Each load is a fresh process, timed from start to exit, imports included; memory is its peak RSS.
The figures are medians of three. Ours is the whole of `load_workload`: it finds the format, checks
every cell, drops what does not fit, sorts, and finds the shared prefixes. pandas is told the
format, and only parses.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import Row, record

NUM_ROWS = 1_000_000
# A child's peak memory starts at its parent's, so this process never holds a trace.
_WRITE = """
import sys
import numpy as np
rng, count = np.random.default_rng(0), int(sys.argv[3])
times_us = np.cumsum(rng.exponential(180_000, count)).astype(np.int64)
stamps = np.datetime_as_string(np.datetime64("2023-11-16T18:15:46", "us") + times_us).tolist()
prompts, answers = rng.integers(2, 8000, count).tolist(), rng.integers(1, 1000, count).tolist()
with open(sys.argv[1], "w") as azure, open(sys.argv[2], "w") as mooncake:
    azure.write("TIMESTAMP,ContextTokens,GeneratedTokens\\n")
    rows = zip(stamps, times_us.tolist(), prompts, answers)
    for row, (stamp, us, prompt, answer) in enumerate(rows):
        azure.write(f"{stamp.replace('T', ' ')}0,{prompt},{answer}\\n")
        ids = [0, *range(row // 4 * 16 + 1, row // 4 * 16 + 1 + prompt // 512)]
        mooncake.write(
            f'{{"timestamp": {us // 1000}, "input_length": {prompt}, "output_length": {answer}, '
            f'"hash_ids": {ids}}}\\n'
        )
"""
_OURS = """
import sys
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
print(len(load_workload(Spec(model="llama3.1-8b", workload=sys.argv[1])).arrivals_s))
"""
_PANDAS = "import sys, pandas; print(len(pandas.{}))"
_PEERS = {
    "Azure": _PANDAS.format("read_csv(sys.argv[1], parse_dates=['TIMESTAMP'])"),
    "Mooncake": _PANDAS.format("read_json(sys.argv[1], lines=True)"),
}


def _run(code: str, trace: Path) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code, trace], stdout=subprocess.PIPE) as child:
        assert child.stdout
        printed = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    if printed.split() != [b"%d" % NUM_ROWS]:
        sys.exit(f"{trace.name} was not loaded whole: {printed!r}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def _rows(name: str, trace: Path) -> list[Row]:
    runs = [(*_run(_OURS, trace), *_run(_PEERS[name], trace)) for _ in range(3)]
    ours_s, ours_mb, peer_s, peer_mb = map(statistics.median, zip(*runs, strict=True))
    what = f"A million-row {name} trace ({trace.stat().st_size / 1e6:.0f} MB)"
    return [
        Row(
            measure=f"{what}: {measure}",
            ours=form.format(ours),
            peer=f"pandas: {form.format(peer)}",
            limit="",
            ratio=f"{ours / peer:.2f}",
            target=target,
            basis="measured",
        )
        for measure, form, ours, peer, target in (
            ("time to load", "{:.1f} s", ours_s, peer_s, "under 5 s"),
            ("peak memory", "{:.0f} MB", ours_mb, peer_mb, "under 500 MB"),
        )
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        traces = {"Azure": Path(folder, "azure.csv"), "Mooncake": Path(folder, "mooncake.jsonl")}
        subprocess.run([sys.executable, "-c", _WRITE, *traces.values(), str(NUM_ROWS)], check=True)
        record("load_trace", [row for name, path in traces.items() for row in _rows(name, path)])


if __name__ == "__main__":
    main()
