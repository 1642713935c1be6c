"""Is the preview what is served? Ten minutes of `serve --autoscale`, on emulated workers.

The rate triples at once, and later the mix turns from long prompts to long answers. Only the
commands are used, with default settings. The client draws other arrivals than the preview's.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.planned_load import COMMAND, printed
from benchmarks.table import Row, record
from deploy.supervisor.control import ask_supervisor

MODEL, TTFT_S, TPOT_S, PHASE_S = "llama2-70b", 2.0, 0.06, 200
PHASES = [(3, 2000, 100), (9, 2000, 100), (9, 200, 600)]  # the rate, and the mean lengths
FLAGS = ("--model", MODEL, "--backend", "emulated", "--devices", "8")
FLAGS += ("--workload", "1000-3000:50-150", "--tpot-ms", str(1000 * TPOT_S))


def previewed(folder):
    rows = [
        f"{PHASE_S * index + offset_s},{qps},{prompt},{answer}\n"
        for index, (qps, prompt, answer) in enumerate(PHASES)
        for offset_s in (0, PHASE_S - 0.01)
    ]
    path = folder / "rates.csv"
    path.write_text(
        "start_s,requests_per_s,mean_prompt_tokens,mean_output_tokens\n" + "".join(rows)
    )
    return printed("size", *FLAGS, "--rates", path, "--offer", "h200:1")["offers"][0]


async def ask(session, url, prompt, num_tokens):
    """How it ended: on time, late, refused or cut."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": num_tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    sent_s, first_s, last = time.monotonic(), None, b"data: {}"
    try:
        async with session.post(f"{url}/v1/completions", json=body) as response:
            if response.status != 200:
                return "refused"
            async for line in response.content:
                if line.startswith(b"data: {"):
                    first_s, last = first_s or time.monotonic(), line
    except aiohttp.ClientError:
        return "cut"
    if (json.loads(last[6:]).get("usage") or {}).get("completion_tokens") != num_tokens:
        return "cut"
    tpot_s = (time.monotonic() - first_s) / (num_tokens - 1)
    return "on time" if first_s - sent_s <= TTFT_S and tpot_s <= TPOT_S else "late"


async def offer(url):
    rng, began_s, asked = np.random.default_rng(1), time.monotonic(), []
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session:
        for index, (qps, *means) in enumerate(PHASES):
            for at_s in PHASE_S * (index + np.sort(rng.random(rng.poisson(qps * PHASE_S)))):
                length, num_tokens = (round(mean * rng.uniform(0.5, 1.5)) for mean in means)
                prompt = rng.integers(10, 30_000, length).tolist()
                await asyncio.sleep(began_s + at_s - time.monotonic())
                asked.append((at_s, asyncio.create_task(ask(session, url, prompt, num_tokens))))
        return [(at_s, await task) for at_s, task in asked]


async def gpu_seconds(state):
    """Of every worker that exists, also while it starts or drains."""
    total, last_s = 0.0, time.monotonic()
    end_s = last_s + PHASE_S * len(PHASES)
    while last_s < end_s:
        await asyncio.sleep(1)
        status = await asyncio.to_thread(ask_supervisor, state)
        now_s = min(time.monotonic(), end_s)
        total += (now_s - last_s) * sum(len(worker.devices) for worker in status.workers)
        last_s = now_s
    return total


async def run(state):
    return await asyncio.gather(offer(ask_supervisor(state).url), gpu_seconds(state))


def main():
    with tempfile.TemporaryDirectory() as name:
        preview = previewed(folder := Path(name))
        print([(step["start_s"], step["layout"]) for step in preview["schedule"]], file=sys.stderr)
        words = ("serve", *FLAGS, "--device", "h200", "--layout", preview["schedule"][0]["layout"])
        words += ("--autoscale", "--port", "0", "--state-dir", folder / "state", "--json")
        with subprocess.Popen([COMMAND, *words], stdout=subprocess.PIPE) as server:
            try:
                if not server.stdout.readline():
                    sys.exit("it did not start")
                print(time.strftime("%F %T the load begins"), file=sys.stderr)
                timed, used = asyncio.run(run(folder / "state"))
            finally:
                server.terminate()
    print([(round(at_s), end) for at_s, end in timed if end != "on time"], file=sys.stderr)
    ends, planned = [end for _, end in timed], 3600 * preview["gpu_hours"]
    within = f"{ends.count('on time') / len(ends):.2%} of {len(ends):,}"
    rows = [
        ("share within bounds", within, f"{preview['attainment']:.2%}", "", "97%"),
        ("GPU-seconds", f"{used:,.0f}", f"{planned:,.0f}", f"{used / planned:.2f}x", "within 10%"),
        ("streams cut", str(ends.count("cut")), "", "", "0"),
    ]
    record(
        "autoscale_live",
        [
            Row(
                f"Ten live minutes: {what}",
                ours,
                peer and f"the preview: {peer}",
                "",
                *rest,
                "emulated",
            )
            for what, ours, peer, *rest in rows
        ],
    )


if __name__ == "__main__":
    main()
