"""Is what was planned served? `python -m benchmarks.planned_load [CASE]`, on emulated workers.

Only the commands are used, with default settings: `plan`, `serve`, and `bench`, which runs
LoadGen. Each layout gets 90% of its planned rate and then three times it. Goodput counts the
requests that arrived in the second half of the overload and met both bounds.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.table import Row, record
from splitserve.config.layout import parse_layout

COMMAND = Path(sys.executable).with_name("splitserve")
MACHINE = ("--device", "rtx-pro-6000", "--devices", "8")
# Each case's traffic, and its layouts. None stands for the best hybrid.
CASES = {
    "interactive": (("--scenario", "interactive"), ("2P+6D", "8A")),
    "server": (("--scenario", "server"), ("8A", "3P+5D")),
    "hybrid": (("--workload", "3000:200", "--tpot-ms", "60"), (None,)),
}
# Two cores cannot offer these three times their rate. They would also hold over 5,000 streams, at
# four of the frontend's file descriptors each, so about half the GPUs are overloaded instead.
HALVED = {("server", "8A"): "4A", ("server", "3P+5D"): "2P+3D"}
DURATION_S = 60
# Early stopping allows a short run far fewer late queries than the 1% of the planned 600 s. In
# Interactive, the shortest answers are late at any load.
INTERACTIVE_DURATION_S = 150
FEWEST_QUERIES = 1500  # with fewer, LoadGen's p99 allows next to no late query


def printed(*words):
    """`bench` ends with 1 when a run is not valid, and still prints it."""
    done = subprocess.run([COMMAND, *map(str, words), "--json"], capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


class Case:
    def __init__(self, name, traffic):
        self.name = name
        self.duration_s = INTERACTIVE_DURATION_S if name == "interactive" else DURATION_S
        self._flags = ("--model", "llama2-70b", *traffic)

    def plan(self, layout):
        if layout is None:
            rows = printed("plan", *self._flags, *MACHINE)["layouts"]
            layout = next(row["layout"] for row in rows if parse_layout(row["layout"]).is_hybrid)
        return printed("plan", *self._flags, *MACHINE, "--layout", layout)["layouts"][0]

    @contextlib.contextmanager
    def serving(self, layout):
        """Its URL."""
        with tempfile.TemporaryDirectory() as state:
            words = ("serve", *self._flags, *MACHINE, "--layout", layout, "--backend", "emulated")
            words += ("--port", "0", "--state-dir", state, "--json")
            with subprocess.Popen([COMMAND, *words], stdout=subprocess.PIPE, text=True) as server:
                try:
                    if not server.stdout.readline():
                        sys.exit(f"{layout} did not start")
                    yield printed("status", "--state-dir", state)["url"]
                finally:
                    server.terminate()

    def offer(self, url, qps, duration_s=DURATION_S):
        with tempfile.TemporaryDirectory() as out:
            length = ("--min-duration-s", duration_s, "--min-queries", FEWEST_QUERIES)
            flags = (*self._flags, *length, "--backend", "emulated", "--out", out)
            trial = printed("bench", "--url", url, "--qps", qps, *flags)
        print(f"{qps:.1f}/s: {trial['reason']}", *trial["notes"], file=sys.stderr)
        return trial


def within_plan(measure, trial):
    ours = (
        f"{'VALID' if trial['valid'] else 'INVALID'}, {trial['num_refused']:,} of "
        f"{trial['num_queries']:,} refused; p99 TTFT {trial['ttft_p99_ms']:,.0f} ms, "
        f"TPOT {trial['tpot_p99_ms']:.1f} ms"
    )
    return Row(measure, ours, "", "", "", "VALID, none refused", "emulated")


def fresh_row(case, plan, url):
    title = f"{plan['layout']}, {case.name}, planned at {plan['qps']:.1f} requests/s"
    return within_plan(f"{title}: at 90%", case.offer(url, 0.9 * plan["qps"], case.duration_s))


def overload_row(case, plan, url, measure="... goodput at 3x"):
    trial = case.offer(url, 3 * plan["qps"])
    if (goodput := trial["steady_goodput_qps"]) is None:
        return Row(measure, f"failed: {trial['reason']}", "", "", "", "0.95x", "emulated")
    ours, ratio = f"{goodput:.1f} requests/s", f"{goodput / plan['qps']:.2f}x"
    return Row(measure, ours, "the plan", "", ratio, "0.95x", "emulated")


def halved_overload_row(case, layout):
    plan = case.plan(layout)
    with case.serving(layout) as url:
        measure = f"... goodput at 3x, on fewer GPUs: {layout}, planned at {plan['qps']:.1f}"
        return overload_row(case, plan, url, measure)


def rows_of(name):
    traffic, layouts = CASES[name]
    case = Case(name, traffic)
    for plan in map(case.plan, layouts):
        half = HALVED.get((name, plan["layout"]))
        with case.serving(plan["layout"]) as url:
            yield fresh_row(case, plan, url)
            if not half:
                yield overload_row(case, plan, url)
        if half:
            yield halved_overload_row(case, half)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        record(f"planned_load {name}", list(rows_of(name)))
