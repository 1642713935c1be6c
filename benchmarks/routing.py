"""The best valid rate under our routing and under Dynamo's stock modes, on the same workers.

`python -m benchmarks.routing [hybrid] [split]`. The lengths are those of the Azure conversation
trace that fit Llama 2's context, and arrivals are LoadGen's. A case's emulated deployments run side
by side, each with its own search to 1%, in trials of 40 s. SPLITSERVE_TEST_DATA names the folder
that holds the trace.
"""

import contextlib
import dataclasses
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from msgspec import structs

from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record, skip
from harness.sweep.rate_search import search_url
from harness.sweep.search import nearest_miss
from harness.workload.load import load_workload

# The conditional mode prefills on a decode worker while each prefill worker has so many queued.
BUSY_TOKENS = 10_240
# A layout, and the stock modes that it is raced against. Only the conditional mode can use a
# hybrid's workers for prompts, so any other would make a split of it.
CASES = {
    "hybrid": ("3P+5A", ["kv-conditional"]),
    "split": ("3P+5D", ["load-aware", "least-loaded", "round-robin"]),
}


def stock(mode, prefill_engine):
    tuned = (
        "conditional_disagg_policy=prefill_load",
        f"conditional_disagg_prefill_busy_threshold={BUSY_TOKENS / prefill_engine.max_num_tokens}",
        "prefill_load_scale=16",
    )
    settings = tuned if mode == "kv-conditional" else ()
    return {"router": "dynamo", "stock_mode": mode, "stock_settings": settings}


def race(layout, peers, spec, workload):
    result = planned(layout, workload, spec)
    arms = {"ours": {}} | {mode: stock(mode, result.groups[0].engine) for mode in peers}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = {name: stack.enter_context(emulated(result, **arms[name])).url for name in arms}

        def search(name):
            def say(line):
                print(name, line, flush=True)

            return search_url(urls[name], spec, workload, 0.98 * result.qps, folder / name, say)

        psutil.cpu_percent()
        with ThreadPoolExecutor(len(urls)) as threads:
            found = dict(zip(urls, threads.map(search, urls), strict=True))
        machine = f"cores {psutil.cpu_percent():.0f}% busy"
    ours = found.pop("ours")
    peer_qps = max(map(best_qps, found.values()))
    return Row(
        measure=f"Best valid requests/s, {layout}, Azure conversation lengths",
        ours=in_words(ours),
        peer="; ".join(f"stock {mode} {in_words(each)}" for mode, each in found.items()),
        limit=machine,
        ratio=f"{best_qps(ours) / peer_qps:.2f}x" if peer_qps else "",
        target="1x",
        basis="emulated",
    )


def best_qps(found):
    return found.best.target_qps if found.best else 0.0


def in_words(found):
    miss = nearest_miss(found.trials)
    return f"{best_qps(found):.1f}" + (f" (not {miss.target_qps:.1f})" if miss else "")


def main(names):
    data = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
    if not (trace := data / "traces/AzureLLMInferenceTrace_conv.csv").is_file():
        skip(f"{trace} is missing: set SPLITSERVE_TEST_DATA")
    spec = structs.replace(
        REFERENCE, workload=str(trace), min_duration_s=40, precision=0.01, prefix_caching=False
    )
    workload = dataclasses.replace(load_workload(spec), arrivals_s=None)
    for name in names or CASES:
        record(f"routing {name}", [race(*CASES[name], spec, workload)])


if __name__ == "__main__":
    main(sys.argv[1:])
