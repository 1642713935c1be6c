"""The most sessions of real agents: as planned, with host memory, and against Dynamo's KV router.

`benchmarks.session_case` describes the case. Each figure is a sweep's own search, to 5%, whose
first trial has the planned number of sessions; the hit rates are that trial's. The peer has the
settings that `benchmarks.session_tuning` found.
"""

import json

import psutil
from msgspec import structs

from benchmarks.session_case import HOST_CACHE_GB, LAYOUT, miniature, searching
from benchmarks.session_tuning import FILE
from benchmarks.table import Row, record
from harness.sweep.search import nearest_miss

JUDGED_S = 60  # about 15 turns of each session, or 16 minutes at full size


class Held:
    """One search's result."""

    def __init__(self, case, start, stock_settings=None):
        spec = structs.replace(case.spec, min_duration_s=JUDGED_S)
        with searching(case._replace(spec=spec), stock_settings) as search:
            psutil.cpu_percent()
            found = search.run([], start)
            self.machine = f"cores {psutil.cpu_percent():.0f}% busy"
        if any(trial.saturated for trial in found.trials):
            self.machine += "; the load generator was saturated"
        self.first, self.miss = found.trials[0], nearest_miss(found.trials)
        self.sessions = found.best.sessions if found.best else 0

    def __str__(self):
        return f"{self.sessions}" + (f" (not {self.miss.sessions})" if self.miss else "")


def beside_plan(title, case, held):
    plan, first = case.plan, held.first
    yield Row(
        f"{title}: sessions held",
        str(held),
        f"plan: {plan.sessions}; at full size, {case.full_size_plan.sessions}",
        held.machine,
        f"plan {plan.sessions / held.sessions - 1:+.1%}" if held.sessions else "",
        "within 10%",
        "emulated",
    )
    for tier, planned in hit_rates(plan).items():
        emulated = hit_rates(first)[tier]
        yield Row(
            f"... prompt tokens found in {tier} memory, with {first.sessions} sessions",
            f"{emulated:.1%}",
            f"plan: {planned:.1%}",
            "",
            f"plan {100 * (planned - emulated):+.1f} points",
            "within 3 points",
            "emulated",
        )


def hit_rates(point):
    if point.host_hit_rate is None:
        return {"GPU": point.cache_hit_rate}
    return {"GPU": point.cache_hit_rate - point.host_hit_rate, "host": point.host_hit_rate}


def versus(measure, ours, other, name, target):
    ratio = f"{ours.sessions / other.sessions:.2f}x" if other.sessions else ""
    return Row(measure, str(ours), f"{name}: {other}", other.machine, ratio, target, "emulated")


def rows():
    plain, tiered = miniature(None), miniature(HOST_CACHE_GB)
    without, ours = (Held(case, case.plan.sessions) for case in (plain, tiered))
    tuning = json.loads(FILE.read_text())
    peer = Held(tiered, tuning["sessions"], tuning["best"])
    yield from beside_plan(LAYOUT, plain, without)
    yield from beside_plan(f"{LAYOUT}, {HOST_CACHE_GB} GB of host memory a GPU", tiered, ours)
    yield versus("Sessions held with host memory", ours, without, "without", "2x")
    yield versus("... by our router", ours, peer, "Dynamo's tuned KV router", "1.15x")


if __name__ == "__main__":
    record("sessions", list(rows()))
