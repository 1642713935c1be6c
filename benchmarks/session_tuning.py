"""Tunes Dynamo's KV router for the race of sessions: `python -m benchmarks.session_tuning`.

As `benchmarks.stock_tuning` does, at 90% of our planned sessions and on the race's own first turns.
The winners and every score go to `session_settings.json`, which `benchmarks.sessions` reads.
"""

import math
from pathlib import Path

from benchmarks.session_case import HOST_CACHE_GB, miniature, searching
from benchmarks.stock_tuning import LOAD, descend
from splitserve.files import write_json

FILE = Path(__file__).with_name("session_settings.json")


def knobs(case):
    """It starts from the best settings for Mooncake's conversations, but for their queue."""
    steps = round(4000 / case.groups[0].engine.max_num_tokens, 2)  # most of a lost context
    yield [
        {"prefill_load_scale": 64, "overlap_score_credit": 4, "decode_active_request_weight": 32}
    ]
    yield [{"overlap_score_credit": credit} for credit in (1, 16)]
    yield [{"host_cache_hit_weight": 1.0}]
    yield [{"prefill_load_scale": 4}]
    yield [
        {"router_queue_policy": "wspt", "router_queue_threshold": threshold}
        for threshold in (steps / 8, steps)
    ]
    yield [{"prefill_load_scale": 512}]
    yield [{"overlap_score_credit": 2}]


def tune():
    case = miniature(HOST_CACHE_GB)
    sessions = round(LOAD * case.plan.sessions)

    def pressure(settings):
        with searching(case, settings) as search:
            trial = search.trial(0, sessions=sessions)
        return round(trial.pressure, 3) if trial.has_figures else math.inf

    best, tried = descend("sessions", knobs(case), pressure)
    return {"best": best, "sessions": sessions, "share_of_bound": tried}


if __name__ == "__main__":
    write_json(FILE, tune())
