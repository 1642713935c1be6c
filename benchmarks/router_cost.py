"""CPU and delay of our frontend and router, against Dynamo's stock routing on the same workers.

The emulated reference machine gets OpenOrca's lengths at the published 109 requests/s, or at the
layout's planned rate if that is less. After 30 s, 20 s are measured. The stock figure leaves out
our gate's thread. Added TTFT is the client's, less the time that the worker reports for queueing
and prefill; it includes the client's own delays, on the same two cores.
"""

import gc
import time

import numpy as np
import uvloop

from benchmarks.processes import cpu_s, thread_cpu_s
from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from harness.workload.load import load_workload

REFERENCE_QPS, WARM_S, MEASURED_S = 109, 30, 20


def requests_of(workload):
    rng = np.random.default_rng(0)
    while True:
        row = rng.integers(len(workload))
        prompt = rng.integers(3, 32000, workload.prompt_lens[row]).tolist()
        yield prompt, int(workload.output_lens[row])


async def cost(result, router, workload, qps):
    with emulated(result, router=router) as served:
        pids = [process.pid for process in served.status().processes]

        def used_s():
            """By Dynamo's frontend, our gate and our router."""
            gate_s = thread_cpu_s(pids[0])[pids[0]]
            return np.array([cpu_s(pids[0]) - gate_s, gate_s, sum(map(cpu_s, pids[1:]))])

        traffic = Traffic(served, requests_of(workload))
        warming = await traffic.offer(qps, WARM_S)
        before, began = used_s(), time.monotonic()
        measured = await traffic.offer(qps, MEASURED_S)
        shares = (used_s() - before) / (time.monotonic() - began)
        # Our router tells the times with the last token, so the requests must run to their end.
        await (traffic.finish() if router == "splitserve" else traffic.abandon())
    assert not [each.error for each in warming + measured if each.error]
    timed = [(each.ttft_ms, each.completion.stages) for each in measured if each.completion.stages]
    added = [ttft_ms - stages["queue_ms"] - stages["prefill_ms"] for ttft_ms, stages in timed]
    return shares, np.percentile(added, 99) if added else None


def compare(layout, workload):
    result = planned(layout, workload)
    qps = min(REFERENCE_QPS, result.qps)
    ours, stock = (uvloop.run(cost(result, r, workload, qps)) for r in ("splitserve", "dynamo"))
    gc.collect()
    measure = f"CPU of frontend and router, {layout} at {qps:.0f} requests/s"
    cells = (
        "{:.0%} of a core: frontend {:.0%}, gate {:.0%}, router {:.0%}".format(
            ours[0].sum(), *ours[0]
        ),
        f"stock router, {stock[0][0]:.0%}",
        "200%",
        f"{ours[0].sum() / stock[0][0]:.2f}x",
    )
    peer = "" if stock[1] is None else f"stock router, {stock[1]:.0f} ms"
    return [
        Row(measure, *cells, "at most 2x", "emulated"),
        Row("... added p99 TTFT", f"{ours[1]:.0f} ms", peer, "", "", "under 75 ms", "emulated"),
    ]


if __name__ == "__main__":
    gc.disable()  # a collection in the client would count as the router's delay
    lengths = load_workload(REFERENCE)
    record("router_cost", [row for layout in ("8A", "3P+5D") for row in compare(layout, lengths)])
