"""The best valid rate under our dispatcher and under Dynamo's router, on the same workers.

`python -m benchmarks.routing [CASE]`. The peer has the settings that `benchmarks.stock_tuning`
found for the case. Each side has its own search with LoadGen, to 2%, every trial from a cold cache.
"""

import sys

from benchmarks.router_cases import CASES, arm_of, search
from benchmarks.stock_tuning import stock, tuned
from benchmarks.table import Row, record


def race(name):
    title, spec, layout = CASES[name]
    arm, settings = arm_of(spec, layout), tuned()[name]["best"]
    ours, peer = search(arm), search(stock(arm, settings), 0.95)
    queue = settings.get("router_queue_policy")
    mode = settings["mode"] + (f" with its {queue} queue" if queue else "")
    yield Row(
        f"{title}, {layout}: best valid requests/s",
        f"{ours}; worst TTFT {ours.worst_ttft_s:.1f} s",
        f"{mode}: {peer}; worst TTFT {peer.worst_ttft_s:.1f} s",
        ours.machine,
        f"{ours.qps / peer.qps:.2f}x" if peer.qps else "",
        "1x",
        "emulated",
    )
    if ours.best:
        error = f"plan {arm.plan.qps / ours.qps - 1:+.1%}"
        rates = f"{ours.qps:.1f}", f"plan: {arm.plan.qps:.1f}"
        yield Row("... beside its plan", *rates, "", error, "within 5%", "emulated")
    if name == "azure":
        four = search(arm.changed(routers=4), ours.qps / arm.plan.qps)
        rates, ratio = (str(four), f"one router: {ours}"), f"{four.qps / ours.qps:.2f}x"
        yield Row("... with four routers", *rates, four.machine, ratio, "0.97x", "emulated")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record("routing", list(race(case)), case)
