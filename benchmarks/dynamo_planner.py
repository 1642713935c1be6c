"""One run of Dynamo's offline replay, with its Planner or a fixed fleet. For `autoscale_race`.

It runs in a Python that has Dynamo's simulator, and needs nothing of ours:
`python dynamo_planner.py TRACE JSON` prints the GPU-hours and the share within the bounds.
"""

import json
import sys

from dynamo.replay.api import run_trace_replay

MODEL, TTFT_MS, TPOT_MS, START_S = "Qwen/Qwen3-32B", 1000, 50, 120


def _engine(role: str, limits: dict) -> dict:
    costs = {"model": MODEL, "backend": "vllm", "system": "h200_sxm", "worker_type": role}
    timing = {"type": "external", "provider": "ais", "config": costs}
    # The Planner's default thresholds are shares of the context. Without one it never scales.
    engine = {"worker_type": role, "timing_model": timing, "max_model_len": 40_960, **limits}
    return {"engine": engine, "startup_time": START_S}


def main(trace: str, prefill: int, generating: int, limits: dict, planner: dict | None) -> None:
    if prefill:
        fleet = {
            "prefill_engine_args": _engine("prefill", {}),
            "decode_engine_args": _engine("decode", limits),
            "num_prefill_workers": prefill,
            "num_decode_workers": generating,
        }
    else:
        fleet = {"extra_engine_args": _engine("aggregated", limits), "num_workers": generating}
    if planner is not None:
        mode = "disagg" if prefill else "agg"
        planner = {"mode": mode, "ttft_ms": TTFT_MS, "itl_ms": TPOT_MS, **planner}
    report = run_trace_replay(
        trace,
        **fleet,
        router_mode="kv_router",
        planner_config=planner,
        capture_per_request=True,
        capture_planner_details=False,
    )
    on_time = sum(
        each["terminal_status"] == "completed"
        and each["ttft_ms"] <= TTFT_MS
        and (each["itl_ms"] or 0) <= TPOT_MS  # the answer's mean
        for each in report.per_request
    )
    print(json.dumps([report.summary["gpu_hours"], on_time / report.summary["num_requests"]]))


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
