"""The best valid rate with a prefix cache, on eight emulated RTX PRO 6000.

`python -m benchmarks.prefix_rates [chat] [mooncake]`. Each deployment has its own search, every
trial from a cold cache, with the layout and settings that the plan finds best for a run of that
length. SPLITSERVE_TEST_DATA names the folder that holds the trace.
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
from harness.sweep.search import SearchResult, nearest_miss
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.serving.cluster import cluster

CHAT = structs.replace(
    REFERENCE,
    workload="chat:system=1000,document=500-1500,user=30-100,answer=40-120,turns=4-6,users=800",
    tpot_ms=100,
    min_duration_s=50,
    precision=0.03,
)
# One pass of 500 rows is too few for p99, and the longest prompts alone take over the bound.
MOONCAKE = structs.replace(
    REFERENCE, model="llama3.1-8b", ttft_ms=5000, percentile=90, min_queries=500, precision=0.03
)
# The stock router's best of over a hundred settings, in a simulation of its cost function.
TUNED_FOR_CHAT = (
    "prefill_load_scale=64",
    "overlap_score_credit=2",
    "decode_active_request_weight=32",
    "conditional_disagg_policy=isl_or_load",
    "conditional_disagg_eff_isl_threshold=256",
    "conditional_disagg_eff_isl_ratio_threshold=0.3",
)
CHAT_BUSY_TOKENS = 7680  # queued at a prefill worker, beyond which decode workers take prompts
TUNED_FOR_MOONCAKE = ("prefill_load_scale=4", "overlap_score_credit=4")
QUEUED = ("router_queue_threshold=4", "router_queue_policy=wspt")
STOCK_TARGET = "1.1x on one case, 1x on the other"
UNSHARED = structs.replace(CHAT, workload="1500-3300:40-120", precision=0.02)
SEARCH_S = 270


@dataclass(frozen=True)
class Arm:
    name: str
    spec: Spec
    workload: Workload
    plan: LayoutResult
    start_share: float = 1.0  # of the planned rate, where the search starts


@dataclass(frozen=True)
class Measured:
    arm: Arm
    found: SearchResult
    cpu_percent: float  # of the whole machine, while the searches ran

    @property
    def qps(self):
        return self.found.best.target_qps if self.found.best else 0.0

    def __str__(self):
        miss = nearest_miss(self.found.trials)
        failed = f" (not {miss.target_qps:.1f})" if miss else ""
        return f"{self.arm.name}: {self.qps:.1f}{failed}"


def ours(spec, layout, *, is_caching=True):
    spec = structs.replace(spec, prefix_caching=is_caching)
    name, workload = layout + ", caching off" * (not is_caching), load_workload(spec)
    return Arm(name, spec, workload, planned(layout, workload, spec))


def stock(name, arm, start_share, settings=()):
    """The same workers behind Dynamo's router. Its conditional mode lets decode workers prefill."""
    mode = "kv-conditional" if parse_layout(arm.plan.layout).is_hybrid else "kv"
    spec = structs.replace(arm.spec, router="dynamo", stock_mode=mode, stock_settings=settings)
    return Arm(name, spec, arm.workload, arm.plan, start_share)


def side_by_side(*arms):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = []
        for arm in arms:
            keys = structs.asdict(arm.spec) | {"port": 0, "oversubscribe": True}
            served = cluster(layout=arm.plan.layout, groups=arm.plan.groups, benchmark=True, **keys)
            urls.append(stack.enter_context(served).url)
            warm_up(connect(urls[-1], arm.spec), 64)

        def search(arm, url):
            def say(line):
                print(f"{arm.name}: {line}", flush=True)

            # Half a step below the prediction, so that two trials can confirm it.
            start_qps = arm.start_share * arm.plan.qps * (1 - arm.spec.precision / 2)
            return search_url(
                url, arm.spec, arm.workload, start_qps, folder / arm.name, say, SEARCH_S
            )

        psutil.cpu_percent()
        with ThreadPoolExecutor(len(arms)) as threads:
            found = list(threads.map(search, arms, urls))
        cpu_percent = psutil.cpu_percent()
    for arm, each in zip(arms, found, strict=True):
        print(f"{arm.name}, planned at {arm.plan.qps:.2f}; cores {cpu_percent:.0f}% busy")
        for trial in each.trials:
            print(
                f"  {trial.describe()}, hit rate {trial.cache_hit_rate}", *trial.notes, flush=True
            )
    return [Measured(*pair, cpu_percent) for pair in zip(arms, found, strict=True)]


def race_row(what, first, peers, target):
    best, every = max(peer.qps for peer in peers), (first, *peers)
    machine = f"cores {max(each.cpu_percent for each in every):.0f}% busy"
    if any(trial.saturated for each in every for trial in each.found.trials):
        machine += "; a load generator was saturated"
    ratio = f"{first.qps / best:.2f}x" if best else ""
    return Row(what, str(first), "; ".join(map(str, peers)), machine, ratio, target, "emulated")


def plan_rows(measured):
    arm, best = measured.arm, measured.found.best
    if best is None:
        return []
    hit_rate = predict(arm.spec, arm.plan.groups, arm.workload, measured.qps).cache_hit_rate
    rates = f"{measured.qps:.1f}", f"plan: {arm.plan.qps:.1f}", ""
    hits = f"{best.cache_hit_rate:.1%}", f"plan: {hit_rate:.1%}", ""
    error = f"plan {arm.plan.qps / measured.qps - 1:+.1%}"
    points = f"plan {100 * (hit_rate - best.cache_hit_rate):+.1f} points"
    return [
        Row("... beside its plan", *rates, error, "within 10%", "emulated"),
        Row("... hit rate at that rate", *hits, points, "within 3 points", "emulated"),
    ]


def chat():
    arm = ours(CHAT, "3P+5A")
    # At these rates one deployment takes most of a core, so the two routers run one after another.
    cached, uncached = side_by_side(arm, ours(CHAT, "6P+2A", is_caching=False))
    busy_steps = CHAT_BUSY_TOKENS / arm.plan.groups[0].engine.max_num_tokens
    settings = (*TUNED_FOR_CHAT, f"conditional_disagg_prefill_busy_threshold={busy_steps}")
    tuned, unshared, unshared_off = side_by_side(
        stock("tuned", arm, 0.95, settings),
        ours(UNSHARED, "6P+2A"),
        ours(UNSHARED, "6P+2A", is_caching=False),
    )
    return [
        race_row("Multi-turn chat, best valid requests/s", cached, [uncached], "2x"),
        race_row("... beside Dynamo's KV router", cached, [tuned], STOCK_TARGET),
        *plan_rows(cached),
        race_row(f"Nothing shared, {UNSHARED.workload}", unshared, [unshared_off], "0.98x"),
    ]


def mooncake():
    data = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
    if not (trace := data / "traces/mooncake_conversation_head500.jsonl").is_file():
        skip(f"{trace} is missing: set SPLITSERVE_TEST_DATA")
    arm = ours(structs.replace(MOONCAKE, workload=str(trace)), "8A")
    tuned = stock("tuned", arm, 1.0, TUNED_FOR_MOONCAKE)
    queued = stock("with its queue", arm, 1.0, TUNED_FOR_MOONCAKE + QUEUED)
    cached, *stocks = side_by_side(arm, tuned, queued)
    what = "Mooncake's trace, best valid requests/s, beside Dynamo's KV router"
    return [race_row(what, cached, stocks, STOCK_TARGET), *plan_rows(cached)]


if __name__ == "__main__":
    cases = {case.__name__: case for case in (chat, mooncake)}
    for name in sys.argv[1:] or cases:
        record(f"prefix_rates {name}", cases[name]())
