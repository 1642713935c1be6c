"""Our autoscaler against Dynamo's Planner on a two-hour ramp, each in its own simulator.

The two simulators have other step times, so each is held against the best fixed fleet in its own.
Both get the same requests. SPLITSERVE_BENCH_DYNAMO names a Python with ai-dynamo 1.6.1 and
aisimulate 0.13.0.dev202610130000000070, and pmdarima, prophet, filterpy, prometheus-api-client
and grpcio for the Planner.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.autoscale_cases import case_of, in_full, qwen_in, servegen
from benchmarks.table import Row, record, skip
from harness.autoscale import traffic as traffics
from harness.autoscale.fixed_fleet import smallest_fixed
from harness.autoscale.replay import replay
from harness.autoscale.traffic import Traffic
from harness.workload.workload import Workload

_SHORT_STEPS = {"max_num_batched_tokens": 512}
_LOAD = {"optimization_target": "sla", "enable_load_scaling": True}
# Prefill workers, generating workers, their limits, and the Planner's settings.
_FIXED = {
    "2P+1D": (2, 1, {}, None),
    "3P+1D": (3, 1, {}, None),
    "3A": (0, 3, _SHORT_STEPS, None),
    "4A": (0, 4, _SHORT_STEPS, None),
}
_PLANNED = {
    "the default target": (2, 1, {}, {"optimization_target": "throughput"}),
    "`latency`": (2, 1, {}, {"optimization_target": "latency"}),
    "`sla`": (2, 1, {}, {"optimization_target": "sla"}),
    "`sla` with load scaling": (2, 1, {}, _LOAD),
    "`sla` with load scaling, told half the TTFT bound": (2, 1, {}, _LOAD | {"ttft_ms": 500}),
    "`sla` with load scaling, half the bound, and two prefill workers or more": (
        2,
        1,
        {},
        _LOAD | {"ttft_ms": 500, "prefill_min_endpoint": 2},
    ),
    "`sla` with load scaling, aggregated": (0, 3, _SHORT_STEPS, _LOAD),
}


def _requests_of(traffic: Traffic) -> Workload:
    queries = traffic.queries(0, len(traffic.arrivals))
    return Workload(
        name="",
        prompt_lens=queries.prompt_lens,
        output_lens=queries.output_lens,
        max_output_tokens=0,
        longest_request=0,
        arrivals_s=queries.arrivals_ms / 1000,
    )


def _write_mooncake(trace: Workload, path: Path) -> None:
    rows = zip(
        trace.arrivals_s, trace.prompt_lens.tolist(), trace.output_lens.tolist(), strict=True
    )
    with path.open("w") as file:
        for index, (time_s, prompt, answer) in enumerate(rows):
            unshared = [*range(16 * index, 16 * index - prompt // -512)]
            row = {"timestamp": 1000 * time_s, "input_length": prompt, "output_length": answer}
            print(json.dumps(row | {"hash_ids": unshared}), file=file)


def _in_dynamo(python: str, trace: Path, name: str, setting: tuple) -> tuple[float, float, str]:
    options = dict(zip(("prefill", "generating", "limits", "planner"), setting, strict=True))
    command = [python, "-I", Path(__file__).with_name("dynamo_planner.py"), trace]
    done = subprocess.run(
        [*command, json.dumps(options)],
        cwd=trace.parent,
        env=os.environ | {"DYN_LOG": "error"},
        stdout=subprocess.PIPE,
        check=True,
    )
    hours, share = json.loads(done.stdout.splitlines()[-1])
    print(f"{name}: {hours:.2f} GPU-hours, {share:.2%}", flush=True)
    return hours, share, name


def main() -> None:
    python = os.environ.get("SPLITSERVE_BENCH_DYNAMO") or skip("SPLITSERVE_BENCH_DYNAMO is not set")
    with tempfile.TemporaryDirectory() as name:
        folder, rates = Path(name), servegen(118_800, 126_000, scale=0.1)
        capacity, drawn = case_of(qwen_in(folder), rates, backend="vllm", weights="bf16")
        settings, trace = capacity.settings, _requests_of(drawn)
        traffic = traffics.of_trace(trace, settings.tick_s, settings.max_seq_len)
        ours, fixed = replay(capacity, traffic), smallest_fixed(capacity, traffic)
        share = in_full(capacity, traffic, ours.ready)
        fixed_share = in_full(capacity, traffic, np.tile(fixed.counts, (len(ours.ready), 1)))
        fixed_hours = settings.num_devices(fixed.counts) * traffic.duration_s / 3600
        _write_mooncake(trace, path := folder / "ramp.jsonl")
        still, planned = (
            [_in_dynamo(python, path, *each) for each in runs.items()]
            for runs in (_FIXED, _PLANNED)
        )
    base_hours, base_share, base = min(run for run in still if run[1] >= 0.99)
    cells = [
        (
            "The smallest fixed fleet that holds 99%: GPU-hours, and share within bounds",
            f"{settings.layout(fixed.counts)}: {fixed_hours:.2f}, {fixed_share:.2%}",
            f"{base}: {base_hours:.2f}, {base_share:.2%}",
            "",
        ),
        (
            "Autoscaled: GPU-hours over that fleet's, and share",
            f"{ours.gpu_hours / fixed_hours:.2f}x, {share:.2%}",
            "",
            "99%, and better on both",
        ),
    ]
    cells += [
        (f"... the Planner with {setting}", "", f"{hours / base_hours:.2f}x, {within:.2%}", "")
        for hours, within, setting in sorted(planned, key=lambda run: -run[1])
    ]
    rows = [Row(*each, "", "", target, "predicted") for *each, target in cells]
    record("autoscale_race", rows)


if __name__ == "__main__":
    main()
