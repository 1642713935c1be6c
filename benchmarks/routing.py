"""The best valid rate of the emulated 3P+5D under our routing and under Dynamo's two stock modes.

The lengths are those of the Azure conversation trace that fit Llama 2's context, and arrivals
are LoadGen's. Three deployments with the same settings run side by side, each with its own
search to 3%, in trials of 40 s. SPLITSERVE_TEST_DATA names the folder that holds the trace.
"""

import contextlib
import dataclasses
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from benchmarks.reference import REFERENCE, emulated, planned
from benchmarks.table import Row, record, skip
from harness.sweep.rate_search import search_url
from harness.workload.load import load_workload

ROUTERS = {
    "ours": {},
    "round-robin": {"router": "dynamo", "stock_mode": "round-robin"},
    "least-loaded": {"router": "dynamo", "stock_mode": "least-loaded"},
}


def main():
    trace = Path(
        os.environ.get("SPLITSERVE_TEST_DATA", ""), "traces/AzureLLMInferenceTrace_conv.csv"
    )
    if not trace.is_file():
        skip(f"{trace} is missing: set SPLITSERVE_TEST_DATA")
    spec = msgspec.structs.replace(
        REFERENCE, workload=str(trace), min_duration_s=40, precision=0.03
    )
    workload = dataclasses.replace(load_workload(spec), arrivals_s=None)
    result = planned("3P+5D", workload, spec)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = {
            name: stack.enter_context(emulated(result, **keys)).url
            for name, keys in ROUTERS.items()
        }

        def best_qps(name):
            def say(line):
                print(name, line, flush=True)

            found = search_url(urls[name], spec, workload, result.qps, folder / name, say)
            return found.best.target_qps if found.best else 0.0

        with ThreadPoolExecutor(len(urls)) as threads:
            best = dict(zip(urls, threads.map(best_qps, urls), strict=True))
    ours = best.pop("ours")
    peers = "stock " + ", ".join(f"{name} {qps:.1f}" for name, qps in best.items())
    cells = (f"{ours:.1f} requests/s", peers, "", f"{ours / max(best.values()):.2f}x", "1x")
    record(
        "routing", [Row("Best valid rate, 3P+5D, Azure conversation lengths", *cells, "emulated")]
    )


if __name__ == "__main__":
    main()
