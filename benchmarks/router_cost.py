"""CPU and delay of our frontend, gate and router, against stock Dynamo on the same workers.

The emulated reference machine gets OpenOrca's lengths at the published 109 requests/s, or at the
layout's planned rate if that is less. After 20 s, 15 s are measured. A stock router's client goes
straight to Dynamo's own port. Added TTFT is the client's, less the time that the prompt queued and
ran in its worker; it includes the client's own delays, on the same cores. As in an MLPerf run, and
as in the load-aware router, prefix caching is off.
"""

import gc
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec
import numpy as np
import psutil
import uvloop

from benchmarks.processes import cpu_s, dynamos_own_url, thread_cpu_s
from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from harness.workload.load import load_workload
from splitserve.runtime.multiplex import SWITCH
from tests.serving.cluster import until

REFERENCE_QPS, WARM_S, MEASURED_S = 109, 20, 15
FIRST_ID, VOCAB_SIZE = 3, 32000


class Cost(NamedTuple):
    shares: np.ndarray  # of a core: Dynamo's frontend, our gate and our router
    added_ms: np.ndarray  # median and p99
    machine_share: float  # of all cores, with the workers and the client


def requests_of(workload):
    """A prompt's first token tells its place in the run."""
    rng = np.random.default_rng(0)
    for first in itertools.cycle(range(FIRST_ID, VOCAB_SIZE)):
        row = rng.integers(len(workload))
        prompt = rng.integers(FIRST_ID, VOCAB_SIZE, workload.prompt_lens[row] - 1).tolist()
        yield [first, *prompt], int(workload.output_lens[row])


async def measure(served, workload, qps, times_file):
    frontend, *routers = (process.pid for process in served.status().processes)
    if not routers:
        served.url = await dynamos_own_url(served, frontend)

    def used_s():
        gate_s = thread_cpu_s(frontend)[frontend]
        return np.array([cpu_s(frontend) - gate_s, gate_s, sum(map(cpu_s, routers))])

    traffic = Traffic(served, requests_of(workload))
    warming = await traffic.offer(qps, WARM_S)
    before, began, _ = used_s(), time.monotonic(), psutil.cpu_percent()
    measured = await traffic.offer(qps, MEASURED_S)
    shares, machine = (used_s() - before) / (time.monotonic() - began), psutil.cpu_percent() / 100
    await traffic.offer(qps, 1)  # so that the last are timed under load too
    await until(lambda: all(each.completion.times or each.error for each in measured), 60)
    errors = [each.error for each in warming + measured if each.error]
    await traffic.abandon()
    assert not errors, errors[:3]
    worker_ms = dict(np.loadtxt(times_file))
    numbered = enumerate(measured, FIRST_ID + len(warming))
    added_ms = [each.ttft_ms - worker_ms[first] for first, each in numbered]
    return Cost(shares, np.percentile(added_ms, [50, 99]), machine)


def cost(result, workload, qps, *, multiplexed=True, **keys):
    with tempfile.NamedTemporaryFile() as times:
        settings = {
            "PYTHONPATH": str(Path(__file__).with_name("worker_times")),
            "WORKER_TIMES": times.name,
            SWITCH: str(int(multiplexed)),
        }
        with mock.patch.dict(os.environ, settings), emulated(result, **keys) as served:
            found = uvloop.run(measure(served, workload, qps, times.name))
    print(result.layout, keys, multiplexed, found, flush=True)
    gc.collect()
    return found


def compare(layout, workload):
    result = planned(layout, workload, msgspec.structs.replace(REFERENCE, prefix_caching=False))
    qps = min(REFERENCE_QPS, result.qps)
    ours = cost(result, workload, qps)
    aware, turns = (
        cost(result, workload, qps, router="dynamo", stock_mode=mode)
        for mode in ("load-aware", "round-robin")
    )
    plain = cost(result, workload, qps, multiplexed=False)

    def cpu_row(measure, found, target):
        parts = "{:.0%} of a core: frontend {:.0%}, gate {:.0%}, router {:.0%}"
        return Row(
            measure,
            parts.format(found.shares.sum(), *found.shares),
            f"load-aware {aware.shares.sum():.0%}, round-robin {turns.shares.sum():.0%}",
            f"the machine was {found.machine_share:.0%} busy",
            f"{found.shares.sum() / aware.shares.sum():.2f}x",
            target,
            "emulated",
        )

    held = ", first token held" if result.groups[-1].holds_first_token else ""
    return [
        cpu_row(f"CPU, {layout} at {qps:.0f} requests/s", ours, "at most 1.5x"),
        Row(
            f"... added p99 TTFT{held}",
            "{1:.0f} ms (median {0:.0f})".format(*ours.added_ms),
            f"load-aware {aware.added_ms[1]:.0f} ms, round-robin {turns.added_ms[1]:.0f}",
            "",
            f"{ours.added_ms[1] / aware.added_ms[1]:.2f}x",
            "under 50 ms, or at most 1.5x",
            "emulated",
        ),
        cpu_row("... CPU, calling workers through Dynamo", plain, ""),
    ]


if __name__ == "__main__":
    gc.disable()  # a collection in the client would count as the router's delay
    lengths = load_workload(REFERENCE)
    record("router_cost", [row for layout in ("8A", "3P+5D") for row in compare(layout, lengths)])
