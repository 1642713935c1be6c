"""Tunes Dynamo's router for each race: `python -m benchmarks.stock_tuning [CASE]`.

Each knob's values are tried in turn on the real router, at 90% of our planned rate and on the very
requests of the race. The value stays that leaves the latencies furthest inside their bounds. The
winners and every score go to `stock_settings.json`, which `benchmarks.routing` reads.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.router_cases import CASES, arm_of, serving
from harness.mlperf.prefix_cache import with_runs_kept_apart
from harness.mlperf.trial import TrialOptions, connect, run_trial
from splitserve.config.layout import parse_layout
from splitserve.files import write_json

FILE = Path(__file__).with_name("stock_settings.json")
LOAD = 0.9


def knobs(arm):
    """Each is a list of changes. A threshold counts steps of the workers that compute prompts."""

    def values(name, *numbers):
        return [{name: number} for number in numbers]

    def steps(num_tokens):
        return round(num_tokens / arm.plan.groups[0].engine.max_num_tokens, 2)

    is_hybrid, has_hits = parse_layout(arm.plan.layout).is_hybrid, arm.spec.prefix_caching
    start = {"mode": "kv-conditional" if is_hybrid else "kv" if has_hits else "load-aware"}
    start["prefill_load_scale"] = 64 if has_hits else 16
    if has_hits:
        start["overlap_score_credit"] = 2
    if is_hybrid:
        start["conditional_disagg_policy"] = "isl_or_load" if has_hits else "prefill_load"
        start["conditional_disagg_prefill_busy_threshold"] = steps(8000)
    if is_hybrid and has_hits:
        start["conditional_disagg_eff_isl_threshold"] = 256
        start["conditional_disagg_eff_isl_ratio_threshold"] = 0.3
    yield [start]
    yield values("prefill_load_scale", start["prefill_load_scale"] // 4)
    if has_hits:
        yield values("overlap_score_credit", 4)
    if is_hybrid:
        yield values("conditional_disagg_prefill_busy_threshold", steps(5000), steps(11_000))
    yield values("decode_active_request_weight", 32)
    yield [
        {"router_queue_policy": policy, "router_queue_threshold": steps(num_tokens)}
        for policy in ("fcfs", "wspt")
        for num_tokens in (3000, 16_000)
    ]
    if not (is_hybrid or has_hits):
        yield values("mode", "least-loaded", "round-robin")


def stock(arm, settings):
    """The same workers behind Dynamo's router. The modes without a cost take no settings."""
    rest = dict(settings)
    mode = rest.pop("mode")
    has_cost = mode not in ("least-loaded", "round-robin")
    assignments = tuple(f"{name}={value}" for name, value in rest.items()) * has_cost
    return arm.changed(router="dynamo", stock_mode=mode, stock_settings=assignments)


def pressure(arm):
    """The larger of TTFT and TPOT, as a share of its bound."""
    with serving(arm) as url, tempfile.TemporaryDirectory() as folder:
        endpoint = with_runs_kept_apart(connect(url, arm.spec), arm.workload)
        qps = LOAD * arm.plan.qps
        trial = run_trial(endpoint, arm.spec, arm.workload, qps, Path(folder), TrialOptions())
    return round(trial.pressure, 3) if trial.has_figures else math.inf


def descend(name, all_changes, score_of):
    """The settings with the least score, changing one knob after another, and every score."""
    best, least, tried = {}, math.inf, {}
    for changes in all_changes:
        for change, settings in [(change, best | change) for change in changes]:
            label = " ".join(f"{key}={value}" for key, value in change.items()) if best else "start"
            tried[label] = score = score_of(settings)
            print(name, label, score, flush=True)
            if score < least or not best:
                best, least = settings, score
    return best, tried


def tune(name):
    arm = arm_of(*CASES[name][1:])
    best, tried = descend(name, knobs(arm), lambda settings: pressure(stock(arm, settings)))
    return {"best": best, "qps": round(LOAD * arm.plan.qps, 1), "share_of_bound": tried}


def tuned():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        found = tune(case)
        write_json(FILE, tuned() | {case: found})
