"""Three times capacity, and back: goodput, the time to refuse, and the time to recover.

Capacity is the planner's best valid rate. Each deployment gets half of it for 15 s, three times
it for 40 s, and half again for 25 s. Goodput counts the requests that arrived in the last 30 s of
the overload and then met both bounds. Latency is back to normal from the last request that was
refused, or slower than 1.2 times the slowest before the overload.
"""

import asyncio
import contextlib
import itertools
import sys
import time

import numpy as np

from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from harness.plan.api import plan
from harness.workload.load import load_workload
from splitserve.spec import DEFAULT_MODEL, Spec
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
REAL = {"SmolLM2": ("2A", "64:16", {"model": DEFAULT_MODEL, "ttft_ms": 2000, "tpot_ms": 200})}
CALM_S, STORM_S, SETTLED_S, AFTER_S = 15, 40, 10, 25


async def storm(name, served, capacity):
    spec = served.spec
    prompt_tokens, max_tokens = map(int, spec.workload.split(":"))
    requests = [(prompt_of(prompt_tokens, seed), max_tokens) for seed in range(50)]
    traffic = Traffic(served, itertools.cycle(requests))
    calm = await traffic.offer(capacity / 2, CALM_S)
    began = time.monotonic()
    rush = await traffic.offer(3 * capacity, STORM_S)
    dropped = time.monotonic()
    after = await traffic.offer(capacity / 2, AFTER_S)
    await traffic.finish()
    await served.clean()
    assert not [each.error for each in calm + rush + after if each.error and not each.is_shed]

    def within(outcome, ttft_ms, tpot_ms):
        return not outcome.error and outcome.ttft_ms <= ttft_ms and outcome.tpot_ms <= tpot_ms

    settled = [each for each in rush if each.completion.began > began + SETTLED_S]
    good = sum(within(each, spec.ttft_ms, spec.tpot_ms) for each in settled) / (STORM_S - SETTLED_S)
    refusal_ms = [(each.ended - each.completion.began) * 1000 for each in rush if each.is_shed]
    normal = [each for each in calm if not each.error and each.ended < began]
    usual = [1.2 * max(getattr(each, key) for each in normal) for key in ("ttft_ms", "tpot_ms")]
    slow = [each.completion.began - dropped for each in after if not within(each, *usual)]
    admitted = sum(not each.is_shed for each in settled) / (STORM_S - SETTLED_S)
    print(name, f"admitted {admitted:.1f}/s", served.status().router.refusals, np.round(slow, 1))
    title, basis = f"{served.deployment.layout}, {spec.workload}, {name}", served.deployment.basis
    worst = f"p99 {np.percentile(refusal_ms, 99):.0f} ms, most {max(refusal_ms):.0f} ms"
    return [
        Row(
            f"Goodput at 3x capacity: {title}",
            f"{good:.1f} requests/s",
            f"predicted capacity, {capacity:.1f}",
            "",
            f"{good / capacity:.2f}x",
            "0.9x",
            basis,
        ),
        Row("... time to refuse", worst, "", "", "", "under 50 ms", basis),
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


async def together(scenarios):
    with contextlib.ExitStack() as stack:
        storms = []
        for name, (layout, lengths, keys) in scenarios.items():
            keys = keys | {"workload": lengths}
            spec = Spec(layouts=(layout,), **keys)
            [planned] = plan(spec, load_workload(spec)).layouts
            served = cluster(keys.pop("model"), layout, groups=planned.groups, **keys)
            storms.append((name, stack.enter_context(served), planned.qps))
        return [
            row for rows in await asyncio.gather(*(storm(*each) for each in storms)) for row in rows
        ]


if __name__ == "__main__":
    sys.setswitchinterval(0.001)  # the supervisors' threads share this process with the clients
    record("overload", asyncio.run(together(EMULATED)) + asyncio.run(together(REAL)))
