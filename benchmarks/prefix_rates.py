"""The best valid rate with a prefix cache, on eight emulated RTX PRO 6000.

`python -m benchmarks.prefix_rates [chat] [mooncake] [unshared]`. A case's deployments run side by
side, each with its own search from a cold cache, and with the settings that the plan gives its
layout for a run of that length. SPLITSERVE_TEST_DATA names the folder that holds the trace.
"""

import contextlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec import structs

from benchmarks.reference import REFERENCE, planned
from benchmarks.table import Row, record, skip
from harness.mlperf.endpoint import warm_up
from harness.mlperf.trial import connect
from harness.plan.api import predict
from harness.results import LayoutResult
from harness.sweep.rate_search import search_url
from harness.sweep.search import nearest_miss
from harness.workload.load import load_workload
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

CHAT = structs.replace(
    REFERENCE,
    workload="chat:system=1000,document=500-1500,user=30-100,answer=40-120,turns=4-6,users=800",
    tpot_ms=100,
    min_duration_s=50,
    precision=0.04,
)
# One pass of 500 rows is too few for p99, and the longest prompts alone take over the bound.
MOONCAKE = structs.replace(
    REFERENCE, model="llama3.1-8b", ttft_ms=5000, percentile=90, min_queries=500, precision=0.04
)
UNSHARED = structs.replace(CHAT, workload="1500-3300:40-120", precision=0.015)


@dataclass(frozen=True)
class Arm:
    spec: Spec
    plan: LayoutResult
    start_share: float = 1.0  # of the planned rate, where the search starts


def stock(arm, start_share, mode, *settings):
    """The same workers behind Dynamo's router."""
    spec = structs.replace(arm.spec, router="dynamo", stock_mode=mode, stock_settings=settings)
    return Arm(spec, arm.plan, start_share)


def ours(spec, layout, workload, **keys):
    spec = structs.replace(spec, **keys)
    return Arm(spec, planned(layout, workload, spec))


def measure(arms, workload):
    """Each arm's search, and how busy the machine was."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = []
        for arm in arms:
            keys = structs.asdict(arm.spec) | {"port": 0, "oversubscribe": True}
            served = cluster(layout=arm.plan.layout, groups=arm.plan.groups, benchmark=True, **keys)
            urls.append(stack.enter_context(served).url)
            warm_up(connect(urls[-1], arm.spec), 64)

        def search(number):
            def say(line):
                print(f"{name_of(arm)}: {line}", flush=True)

            arm = arms[number]
            # Half a step below the prediction, so that two trials can confirm it.
            start_qps = arm.start_share * arm.plan.qps * (1 - arm.spec.precision / 2)
            logs = folder / str(number)
            return search_url(urls[number], arm.spec, workload, start_qps, logs, say)

        psutil.cpu_percent()
        with ThreadPoolExecutor(len(arms)) as threads:
            found = list(threads.map(search, range(len(arms))))
        machine = f"cores {psutil.cpu_percent():.0f}% busy"
    for arm, each in zip(arms, found, strict=True):
        print(name_of(arm), *(figures_of(trial) for trial in each.trials), sep="\n  ")
    is_saturated = any(trial.saturated for each in found for trial in each.trials)
    return found, machine + ", and a load generator saturated" * is_saturated


def name_of(arm):
    spec = arm.spec
    if spec.router == "dynamo":
        return f"stock {spec.stock_mode} ({', '.join(spec.stock_settings) or 'defaults'})"
    return arm.plan.layout + ", caching off" * (spec.prefix_caching is False)


def figures_of(trial):
    return f"{trial.describe()}, hit rate {trial.cache_hit_rate}, TPOT {trial.tpot_mean_ms}"


def best_qps(found):
    return found.best.target_qps if found.best else 0.0


def in_words(arm, found):
    miss = nearest_miss(found.trials)
    failed = f" (not {miss.target_qps:.1f})" if miss else ""
    return f"{name_of(arm)}: {best_qps(found):.1f}{failed}"


def race_row(what, arms, found, peers, machine, target):
    """The first arm against the best of those numbered in `peers`."""
    best = max(best_qps(found[peer]) for peer in peers)
    return Row(
        measure=what,
        ours=in_words(arms[0], found[0]),
        peer="; ".join(in_words(arms[peer], found[peer]) for peer in peers),
        limit=machine,
        ratio=f"{best_qps(found[0]) / best:.2f}x" if best else "",
        target=target,
        basis="emulated",
    )


def plan_rows(arm, found, workload):
    if not (best := found.best):
        return []
    hit_rate = predict(arm.spec, arm.plan.groups, workload, best.target_qps).cache_hit_rate
    rates = f"{best.target_qps:.1f}", f"plan: {arm.plan.qps:.1f}", ""
    hits = f"{best.cache_hit_rate:.1%}", f"plan: {hit_rate:.1%}", ""
    points = f"{100 * (hit_rate - best.cache_hit_rate):+.1f} points"
    error = f"{arm.plan.qps / best.target_qps - 1:+.0%}"
    return [
        Row("... beside its plan", *rates, error, "within 10%", "emulated"),
        Row("... hit rate at that rate", *hits, points, "within 3 points", "emulated"),
    ]


def chat():
    workload = load_workload(CHAT)
    cached = ours(CHAT, "2P+6A", workload)
    arms = [cached, ours(CHAT, "6P+2A", workload, prefix_caching=False), stock(cached, 0.9, "kv-conditional")]
    found, machine = measure(arms, workload)
    what, stocks = "Multi-turn chat, best valid requests/s", range(2, len(arms))
    return [
        race_row(what, arms, found, [1], machine, "2x"),
        race_row("... beside Dynamo's KV router", arms, found, stocks, "", "1.1x on one case"),
        *plan_rows(cached, found[0], workload),
    ]


def mooncake():
    data = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
    if not (trace := data / "traces/mooncake_conversation_head500.jsonl").is_file():
        skip(f"{trace} is missing: set SPLITSERVE_TEST_DATA")
    spec = structs.replace(MOONCAKE, workload=str(trace))
    workload = load_workload(spec)
    cached = ours(spec, "8A", workload)
    arms = [cached, stock(cached, 0.9, "kv")]
    found, machine = measure(arms, workload)
    what, stocks = "Mooncake's conversation trace, best valid requests/s", range(1, len(arms))
    return [
        race_row(what, arms, found, stocks, machine, "1.1x on one case"),
        *plan_rows(cached, found[0], workload),
    ]


def unshared():
    workload = load_workload(UNSHARED)
    arms = [ours(UNSHARED, "6P+2A", workload, prefix_caching=is_on) for is_on in (True, False)]
    found, machine = measure(arms, workload)
    what = f"Nothing shared, {UNSHARED.workload}, best valid requests/s"
    return [race_row(what, arms, found, [1], machine, "0.98x")]


if __name__ == "__main__":
    cases = {case.__name__: case for case in (chat, unshared, mooncake)}
    for name in sys.argv[1:] or cases:
        record(f"prefix_rates {name}", cases[name]())
