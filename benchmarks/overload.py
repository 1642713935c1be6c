"""Three times capacity, and back: goodput, the time to refuse, and the time to recover.

Capacity is the best valid rate at p99: planned for the emulated GPUs, and searched for with
LoadGen for the real model. Each deployment gets half of it for 15 s, three times it for 35 s, and
then the first 15 s of arrivals again. Goodput counts the requests that arrived in the last 20 s
of the overload and met both bounds. Latency is normal again after the last request that was
refused, or slower than its twin before the overload by a tenth of a bound.
"""

import asyncio
import gc
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from harness.plan.api import plan
from harness.sweep.rate_search import search_url
from harness.workload.load import load_workload
from splitserve.config.spec import DEFAULT_MODEL, Spec
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

GPUS = {"model": "llama2-70b", "device": "rtx-pro-6000", "devices": 2, "backend": "emulated"}
EMULATED = {
    "prefill-bound": ("1P+1D", "1000:20", GPUS | {"ttft_ms": 2000, "tpot_ms": 100}),
    "decode-bound": (
        "1P+1D",
        "64:100",
        GPUS | {"ttft_ms": 2000, "tpot_ms": 50, "max_batch_size": 32},
    ),
    "aggregated": ("2A", "500:60", GPUS | {"ttft_ms": 2000, "tpot_ms": 100}),
}
CPU = {"model": DEFAULT_MODEL, "ignore_eos": True, "min_duration_s": 25, "precision": 0.08}
REAL = {"SmolLM2": ("2A", "64:16", CPU | {"ttft_ms": 2000, "tpot_ms": 200})}
SCENARIOS = {"emulated": EMULATED, "real": REAL}
CALM_S, STORM_S, SETTLED_S = 15, 35, 15  # an overload begins once a wait reaches the cap, 8 s


async def storm(name, served, capacity):
    spec = served.spec
    prompt_tokens, max_tokens = map(int, spec.workload.split(":"))
    requests = [(prompt_of(prompt_tokens, seed), max_tokens) for seed in range(50)]
    traffic = Traffic(served, itertools.cycle(requests))
    calm = await traffic.offer(capacity / 2, CALM_S, seed=1)
    await traffic.finish()
    began = time.monotonic()
    rush = await traffic.offer(3 * capacity, STORM_S)
    dropped = time.monotonic()
    after = await traffic.offer(capacity / 2, CALM_S, seed=1)
    await traffic.finish()
    await served.clean()
    assert not [each.error for each in calm + rush + after if each.error and not each.is_shed]

    settled = [each for each in rush if each.completion.began > began + SETTLED_S]
    good = sum(each.is_within(spec.ttft_ms, spec.tpot_ms) for each in settled) / (
        STORM_S - SETTLED_S
    )
    refusal_ms = [(each.ended - each.completion.began) * 1000 for each in rush if each.is_shed]
    slow = [
        each.completion.began - dropped
        for twin, each in zip(calm, after, strict=True)
        if not twin.error
        and not each.is_within(twin.ttft_ms + spec.ttft_ms / 10, twin.tpot_ms + spec.tpot_ms / 10)
    ]
    admitted = sum(not each.is_shed for each in settled) / (STORM_S - SETTLED_S)
    print(name, f"admitted {admitted:.1f}/s", served.status().router.refusals, np.round(slow, 1))
    title, basis = f"{served.deployment.layout}, {spec.workload}, {name}", served.status().basis
    at_once = [each for each in rush if each.is_shed and each.completion.began > began + SETTLED_S]
    at_once_ms = np.array([(each.ended - each.completion.began) * 1000 for each in at_once])
    worst = (
        f"median {np.median(at_once_ms):.0f} ms, {np.mean(at_once_ms < 50):.0%} within 50 ms; "
        f"at the onset, up to {max(refusal_ms) / 1000:.1f} s"
    )
    return [
        Row(
            f"Goodput at 3x capacity: {title}",
            f"{good:.1f} requests/s",
            f"capacity, {capacity:.1f}",
            "",
            f"{good / capacity:.2f}x",
            "0.95x",
            basis,
        ),
        Row("... time to refuse", worst, "", "", "", "50 ms, unless it waited", basis),
        Row(
            "... latency normal again after",
            f"{max(slow, default=0):.1f} s",
            "",
            "",
            "",
            "10 s",
            basis,
        ),
    ]


def capacity_of(spec, planned, keys):
    if spec.resolved_backend == "emulated":
        return planned.qps
    with (
        cluster(spec.model, planned.layout, groups=planned.groups, benchmark=True, **keys) as up,
        tempfile.TemporaryDirectory() as folder,
    ):
        found = search_url(up.url, spec, load_workload(spec), planned.qps, Path(folder), print)
    return found.best.target_qps


def overload(name, layout, lengths, keys):
    keys = keys | {"workload": lengths, "prefix_caching": False}  # the prompts repeat
    spec = Spec(layouts=(layout,), **keys)
    del keys["model"]
    [planned] = plan(spec, load_workload(spec)).layouts
    capacity = capacity_of(spec, planned, keys)
    with cluster(spec.model, layout, groups=planned.groups, **keys) as served:
        return asyncio.run(storm(name, served, capacity))


if __name__ == "__main__":
    gc.disable()  # a collection in the client would count as the server's delay
    sys.setswitchinterval(0.001)  # the supervisor's thread shares this process with the clients
    for kind in sys.argv[1:] or SCENARIOS:
        rows = [row for name, each in SCENARIOS[kind].items() for row in overload(name, *each)]
        record(f"overload {kind}", rows)
