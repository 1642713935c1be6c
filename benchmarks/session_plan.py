"""Does a plan of sessions depend on the log's size, what does host memory add, and what does a
plan cost? Predicted, for Qwen3-VL-30B-A3B and real coding agents on eight H200s.
"""

import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.table import Row, record, skip

DATA = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
LOG = DATA / "traffic/weka-agent-sessions-a.jsonl.gz"
MODEL = DATA / "serving/configs/Qwen3-VL-30B-A3B-Instruct"
QUESTION = ("--model", MODEL, "--device", "h200", "--devices", 8, "--backend", "vllm")
BOUNDS = ("--ttft-ms", 10_000, "--tpot-ms", 100, "--percentile", 95)
HOST_CACHE_GB = 512


def best_row(log, *flags):
    words = map(str, ("plan", *QUESTION, *BOUNDS, "--workload", log, *flags, "--json"))
    command = [Path(sys.executable).with_name("splitserve"), *words]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(printed)["layouts"][0]


def quarters(folder):
    """Every fourth session, from each of the first four."""
    places, parts = {}, [[], [], [], []]
    with gzip.open(LOG, "rt") as lines:
        for line in lines:
            parts[places.setdefault(json.loads(line)["session_id"], len(places)) % 4].append(line)
    for number, part in enumerate(parts):
        (path := folder / f"quarter-{number}.jsonl").write_text("".join(part))
        yield path


def main():
    if not LOG.exists():
        skip(f"there is no {LOG}")
    best_row("100:10", "--layout", "1A", "--min-duration-s", 1)  # compiles the simulator
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    whole = best_row(LOG)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    layout, most = whole["layout"], whole["sessions"]
    with tempfile.TemporaryDirectory() as name:
        parts = [best_row(log, "--layout", layout)["sessions"] for log in quarters(Path(name))]
    tiered = best_row(LOG, "--host-cache-gb", HOST_CACHE_GB)
    rows = [
        (
            f"Sessions on `{layout}`, from each quarter of the log",
            ", ".join(map(str, parts)),
            f"{most} from the whole",
            f"{max(abs(each / most - 1) for each in parts):.0%} apart at most",
            "12%",
            "predicted",
        ),
        (
            f"Sessions with {HOST_CACHE_GB} GB of host memory a GPU",
            f"{tiered['sessions']} on `{tiered['layout']}`",
            f"{most} without",
            f"{tiered['sessions'] / most:.2f}x",
            "2x",
            "predicted",
        ),
        (
            "A whole plan of the log: CPU time and memory",
            f"{cpu_s:.0f} s, {after.ru_maxrss / 2**20:.2f} GB",
            "",
            "",
            "60 s, 2 GB",
            "measured",
        ),
    ]
    record("session_plan", [Row(what, ours, peer, "", *rest) for what, ours, peer, *rest in rows])


if __name__ == "__main__":
    main()
