"""The best valid rate with and without a prefix cache, on eight emulated RTX PRO 6000 GPUs.

Each deployment has its own search, every trial from a cold cache.
"""

from msgspec import structs

from benchmarks.router_cases import CHAT, arm_of, search
from benchmarks.table import Row, record
from harness.plan.api import predict

UNSHARED = structs.replace(CHAT, workload="1500-3300:40-120")


def rows(what, spec, layout, target):
    """Without a cache, the plan's best layout for both workloads is 6P+2A."""
    arm = arm_of(spec, layout)
    on, off = search(arm), search(arm_of(structs.replace(spec, prefix_caching=False), "6P+2A"))
    rates = f"{layout}: {on}", f"6P+2A, caching off: {off}"
    yield Row(what, *rates, on.machine, f"{on.qps / off.qps:.2f}x", target, "emulated")
    if hit_rate := on.best.cache_hit_rate:
        planned = predict(arm.spec, arm.plan.groups, arm.workload, on.qps).cache_hit_rate
        hits, points = (f"{hit_rate:.1%}", f"plan: {planned:.1%}"), 100 * (planned - hit_rate)
        error = f"plan {points:+.1f} points"
        yield Row("... hit rate at that rate", *hits, "", error, "within 3 points", "emulated")


if __name__ == "__main__":
    chat = rows("Multi-turn chat, best valid requests/s", CHAT, "3P+5A", "2x")
    unshared = rows(f"Nothing shared, {UNSHARED.workload}", UNSHARED, "6P+2A", "0.98x")
    record("prefix_rates", [*chat, *unshared])
