"""Who is refused: loads that fit the bounds but not the plan, and a key beside one that floods.

The workers are emulated, the settings are those that `serve` plans, and arrivals are Poisson.
"""

import asyncio
import gc
import itertools
import os
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.table import Row, record
from benchmarks.traffic import Traffic
from harness.plan.api import plan_layout
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.runtime.api_key import KEY_FILE_VARIABLE
from tests.serving.client import prompt_of
from tests.serving.cluster import cluster

_LARGE = {"model": "llama2-70b", "device": "h200", "workload": "3000:300"}
_SMALL = {"model": "llama3.1-8b", "device": "l40s"}
# The deployment, then the load's lengths, and its rate and seconds or the size of its burst.
UNPLANNED = (
    (_LARGE, "1P+1D", "600:600", 8, 45),
    (_SMALL, "1P+1D", "300:256", 32, 20),
    (_SMALL, "1A", "800:128", 40, None),
)
FLOODED = {"model": "llama2-70b", "device": "rtx-pro-6000", "workload": "500:60", "tpot_ms": 100}
FLOOD_S = 120


def traffic_of(served, lengths, api_key=None):
    prompt, answer = map(int, lengths.split(":"))
    return Traffic(served, ((prompt_of(prompt, i), answer) for i in itertools.count()), api_key)


def deployed(keys, layout):
    devices = parse_layout(layout).num_devices
    return cluster(layout=layout, backend="emulated", devices=devices, prefix_caching=False, **keys)


def share_on_time(served, outcomes):
    bounds = served.deployment.bounds
    return sum(each.is_within(bounds.ttft_ms, bounds.tpot_ms) for each in outcomes) / len(outcomes)


async def unplanned(served, lengths, amount, seconds):
    traffic = traffic_of(served, lengths)
    sent = (
        await traffic.offer(amount, seconds) if seconds else [traffic.send() for _ in range(amount)]
    )
    await traffic.finish()
    load = f"{lengths} at {amount}/s" if seconds else f"{amount} of {lengths} at once"
    spec, failed = served.spec, sum(bool(each.error) for each in sent)
    return Row(
        f"{spec.model} on {spec.device}, {served.deployment.layout}: {load}",
        f"{failed} of {len(sent)} refused, {share_on_time(served, sent):.0%} within bounds",
        *("", "", "", "none refused", "emulated"),
    )


async def flooded(served, capacity):
    loud, quiet = (traffic_of(served, FLOODED["workload"], key) for key in ("loud", "quiet"))
    flood, sent = await asyncio.gather(
        loud.offer(5 * capacity, FLOOD_S, seed=1), quiet.offer(capacity / 5, FLOOD_S, seed=2)
    )
    await asyncio.gather(loud.finish(), quiet.finish())
    return Row(
        f"{served.deployment.layout}: a key at a fifth of capacity, beside one at five times it",
        f"{share_on_time(served, sent):.1%} of {len(sent)} within bounds",
        f"the other key: {share_on_time(served, flood):.0%}",
        *("", "", "99%", "emulated"),
    )


def rows():
    for keys, layout, *load in UNPLANNED:
        with deployed(keys, layout) as served:
            yield asyncio.run(unplanned(served, *load))
    with tempfile.TemporaryDirectory() as folder:
        (key_file := Path(folder, "keys")).write_text("loud\nquiet\n")
        for layout in ("2A", "1P+1D"):
            spec = Spec(backend="emulated", devices=2, **FLOODED)
            capacity = plan_layout(spec, parse_layout(layout)).row.qps
            with (
                mock.patch.dict(os.environ, {KEY_FILE_VARIABLE: str(key_file)}),
                deployed(FLOODED, layout) as served,
            ):
                yield asyncio.run(flooded(served, capacity))


if __name__ == "__main__":
    gc.disable()
    record("admission", list(rows()))
